"""Compiles every bundled config and `Detector` recipe with XLA's GPU compiler, without a GPU.

Times are estimates and lower bounds. It fails on a compiler error, and on a program that does not
fit in a card's memory. `make gpu-compile` installs the compiler and runs this.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import jax

from benchmarks import common
from benchmarks.gpu_compile import estimates, workloads
from benchmarks.gpu_compile.cards import CARDS
from benchmarks.simulation import simulate_gpu
from benchmarks.throughput import random_weights

COLUMNS = ("Workload", "Card", "Program", "Runs", "GB", "Launches", "Estimate, ms", "Products, ms")
# These programs run once and briefly, so only `--all-programs` compiles them.
MINOR_PROGRAMS = ("initialize", "finish", "prepare")


def compile_program(function, shapes, donated, device):
    sharding = jax.sharding.SingleDeviceSharding(device)
    jitted = jax.jit(
        function, in_shardings=sharding, out_shardings=sharding, donate_argnums=donated
    )
    return jitted.lower(*shapes).compile()


def count_peak_bytes(compiled):
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes


def report_workload(name, card_name, work, skipped_programs):
    """Prints a row for each program of `work`, and returns a message for each failure."""
    card, failures = CARDS[card_name], []
    device = card.create_device()

    def report_program(function, shapes, donated):
        if (program := function.__name__) in skipped_programs:
            return
        try:
            compiled = compile_program(function, shapes, donated, device)
        except jax.errors.JaxRuntimeError as error:
            failures.append(f"{name}, {card_name}: {program} does not compile: {error}")
            return
        if (peak_bytes := count_peak_bytes(compiled)) > card.usable_bytes:
            failures.append(f"{name}, {card_name}: {program} needs {peak_bytes / 1e9:.1f} GB")
        seconds, products, launches = estimates.estimate_program(compiled.as_text(), card)
        run_count = jax.tree.leaves(shapes[:2])[0].shape[1]
        times = (f"{1e3 * x:.2f}" for x in (seconds, products))
        common.show(
            name, card_name, program, run_count, f"{peak_bytes / 1e9:.2f}", launches, *times
        )

    with simulate_gpu(card.compute_capability, card.usable_bytes, report_program):
        work()
    return failures


def main() -> None:
    known = workloads.list_workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=list(known))
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--all-programs", action="store_true", help="also the brief ones")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # It cannot reload these programs.
    skipped_programs, failures = () if options.all_programs else MINOR_PROGRAMS, []
    common.print_header(*COLUMNS)
    with tempfile.TemporaryDirectory() as directory:
        random_weights.write_random_weights(Path(directory))
        for name in options.only:
            work = known[name](Path(directory))
            for card_name in options.cards:
                failures += report_workload(name, card_name, work, skipped_programs)
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
