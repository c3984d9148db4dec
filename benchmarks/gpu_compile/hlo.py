"""Reads the text of a compiled XLA module."""

import dataclasses
import math
import re

HEADER = re.compile(r"^(?P<is_entry>ENTRY )?%(?P<name>\S+) \(.*\{$")
INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?%(?P<name>\S+) = (?P<shape>.+?) (?P<opcode>[a-z][\w-]*)\((?P<operands>[^)]*)\)"
    r"(?P<attributes>.*)$"
)
ARRAY = re.compile(r"\b(?P<type>pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<dimensions>[\d,]*)\]")


@dataclasses.dataclass(frozen=True)
class Array:
    element_bytes: float
    dimensions: tuple[int, ...]

    @property
    def size(self):
        return math.prod(self.dimensions)


@dataclasses.dataclass(eq=False)
class Instruction:
    """One line of a computation. `arrays` has one entry, or one for each element of a tuple."""

    opcode: str
    arrays: list[Array]
    operands: list["Instruction"]
    attributes: str
    callee: list["Instruction"]
    users: list["Instruction"] = dataclasses.field(default_factory=list)

    @property
    def byte_count(self):
        return sum(array.element_bytes * array.size for array in self.arrays)

    def find_attribute(self, pattern):
        """Returns the first group of `pattern` in the attributes, or None."""
        match = re.search(pattern, self.attributes)
        return match and match[1]


def parse_entry_computation(text):
    """Returns the instructions of the entry computation, each linked to the one that it calls.

    XLA prints a computation before any that calls it, and an instruction after its operands.
    """
    computations, instructions, entry = {}, {}, None
    for line in text.splitlines():
        if header := HEADER.match(line):
            instructions = computations[header["name"]] = {}
            entry = instructions if header["is_entry"] else entry
        elif match := INSTRUCTION.match(line):
            operands = [instructions[name] for name in re.findall(r"%([^\s,]+)", match["operands"])]
            called = re.search(
                r"(?:calls|body|to_apply|branch_computations)=\{?%([^\s,}]+)", match["attributes"]
            )
            instruction = instructions[match["name"]] = Instruction(
                match["opcode"],
                [_parse_array(array) for array in ARRAY.finditer(match["shape"])],
                operands,
                match["attributes"],
                list(computations[called[1]].values()) if called else [],
            )
            for operand in operands:
                operand.users.append(instruction)
    return list(entry.values())


def _parse_array(match):
    dimensions = tuple(map(int, re.findall(r"\d+", match["dimensions"])))
    return Array(int(match["bits"] or 8) / 8, dimensions)
