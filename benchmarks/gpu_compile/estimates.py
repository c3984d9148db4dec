"""A lower bound on the time of a compiled program, from a roofline model of each kernel.

A kernel takes the longest of three times: its launch, its bytes at the card's bandwidth, and its
matrix products at the card's rate. A loop counts once unless XLA knows its number of iterations.
"""

import math
import re
from typing import NamedTuple

from benchmarks.gpu_compile import hlo

LAUNCH_SECONDS = 2.5e-6
CONTROL_FLOW = ("while", "call", "conditional")
# These only name buffers, and launch no kernel.
ALIASING = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")
# These read only a part of their first operand, or overwrite a part of it in place.
PARTIAL_READS = ("slice", "dynamic-slice", "gather")
UPDATED_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}


class Estimate(NamedTuple):
    seconds: float = 0
    product_seconds: float = 0  # The time of the matrix products and convolutions alone.
    launch_count: int = 0


def estimate_program(text, card):
    """Estimates the program that has this optimised HLO text."""
    return _estimate_computation(hlo.parse_entry_computation(text), card)


def _estimate_computation(instructions, card):
    parts = [Estimate()]
    for instruction in instructions:
        if instruction.opcode in CONTROL_FLOW:
            repeats = int(instruction.find_attribute(r"known_trip_count\D+(\d+)") or 1)
            parts.append([repeats * x for x in _estimate_computation(instruction.callee, card)])
        elif instruction.opcode not in ALIASING and not instruction.opcode.endswith("-done"):
            inner = instruction.callee if instruction.opcode == "fusion" else [instruction]
            products = sum(_estimate_product_seconds(x, card) for x in inner)
            transfer = _count_transferred_bytes(instruction) / card.bytes_per_second
            parts.append(Estimate(max(LAUNCH_SECONDS, transfer, products), products, 1))
    return Estimate(*map(sum, zip(*parts, strict=True)))


def _count_transferred_bytes(kernel):
    if kernel.opcode != "fusion":
        # The last output of a library call is its workspace.
        outputs = kernel.arrays[:-1] if kernel.opcode == "custom-call" else []
        written = sum(x.element_bytes * x.size for x in outputs) or kernel.byte_count
        return written + sum(operand.byte_count for operand in kernel.operands)
    updates = [x for x in kernel.callee if x.opcode in UPDATED_OPERAND]
    written = sum(x.operands[UPDATED_OPERAND[x.opcode]].byte_count for x in updates)
    parameters = (x for x in kernel.callee if x.opcode == "parameter")
    return (written or kernel.byte_count) + sum(map(_count_read_bytes, parameters))


def _count_read_bytes(value):
    """Returns how much of a fusion's parameter its users read."""
    total = 0
    for user in value.users:
        is_first_operand = user.operands[0] is value
        if user.opcode == "bitcast":
            total += _count_read_bytes(user) if user.users else value.byte_count
        elif is_first_operand and user.opcode in PARTIAL_READS:
            total += user.byte_count
        elif not (is_first_operand and user.opcode in UPDATED_OPERAND):
            return value.byte_count
    return min(total, value.byte_count)


def _estimate_product_seconds(instruction, card):
    if not (operation_count := _count_operations(instruction)):
        return 0
    if instruction.operands[0].arrays[0].element_bytes == 2:
        precision = "half"
    else:
        is_exact = instruction.find_attribute(r"(?i)(highest|f32_f32_f32)")
        precision = "exact" if is_exact else "tf32"
    return operation_count / card.operations_per_second[precision]


def _count_operations(instruction):
    """Counts the multiplications and additions of a product or a convolution, and 0 otherwise."""
    axes = instruction.find_attribute(r'lhs_contracting_dim\w+"?[=:].([\d,"]*)')
    labels = instruction.find_attribute(r"dim_labels=\w+?_(\w+)->")
    if axes is None and labels is None:
        return 0
    first, second, result = (x.arrays[0] for x in (*instruction.operands[:2], instruction))
    if axes is not None:
        summed = (first.dimensions[int(axis)] for axis in re.findall(r"\d+", axes))
        return 2 * result.size * math.prod(summed)
    # The two gradients of a convolution cost as much as it does, with its arrays in other roles.
    kernel, output = {"Filter": (result, second), "Input": (second, first), None: (second, result)}[
        instruction.find_attribute(r"convBackward(Filter|Input)")
    ]
    return 2 * output.size * kernel.size / kernel.dimensions[labels.index("o")]
