"""Times fsjax beside its fastest peer, on generated data, and prints one table."""

import argparse
import collections
import csv
import functools
import math
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from benchmarks import common
from benchmarks.throughput import processes, timing
from benchmarks.throughput.workloads import POPULATION, WORKLOADS

COLUMNS = (
    *("Model", "Work", "First run, s", "Warm, ms", "Peak, GB", "Fastest peer", "Its ms", "Its GB"),
    *("Ratio", "First-run ratio", "Of the matrix-multiply peak", "Profile, %"),
)


def run_in_subprocess(function, *arguments):
    """In a new process, so that no side shares threads, memory or a GPU with another."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--full", action="store_true", help="add torch.compile and profiles")
    parser.add_argument(
        "--dtype", choices=("float32", "auto", "float16", "bfloat16"), default="float32"
    )
    parser.add_argument("--population", type=int, default=POPULATION, help="models in one")
    parser.add_argument("--sizes", choices=("smoke", "cpu", "accelerator"), default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    parser.add_argument("--no-processes", action="store_true", help="skip train.py and fsjax")
    parser.add_argument("--csv", type=Path, help="also write the rows to this file")
    options = parser.parse_args()
    options.no_processes |= options.jobs > 1  # Their times include compilation.
    options.repeats = 2 if options.full else 1
    return options


def time_peer(workload, peer, spec, options):
    try:
        return run_in_subprocess(timing.time_peer, workload, peer, spec, options)
    except (ImportError, OSError) as missing:  # Not installed, or without its weights.
        print(f"Not compared with {peer}: {missing}")
        return None


def compare(workload, pool, options, directory):
    """Returns each row's name, our timing, and each peer's."""
    ours, spec = pool.submit(run_in_subprocess, timing.time_fsjax, workload, options).result()
    peers = ["PyTorch", *["torch.compile"] * options.full]
    peers += [f"{workload.rival.split('.')[1]}, {mode}" for mode in peers if workload.rival]
    futures = {
        peer: pool.submit(time_peer, workload, peer, spec, options)
        for peer in (*peers, *workload.libraries)
    }
    theirs = {peer: timings for peer, future in futures.items() if (timings := future.result())}
    rows = [(row, own, {peer: theirs[peer][row] for peer in theirs}) for row, own in ours.items()]
    if "PyTorch" in theirs and not options.no_processes:
        rows += processes.compare(workload, spec, options, directory)
    return rows


def compare_all(workloads, options, directory):
    with ThreadPoolExecutor(options.jobs) as pool, ThreadPoolExecutor(options.jobs) as drivers:
        compare_one = functools.partial(compare, pool=pool, options=options, directory=directory)
        yield from zip(workloads, drivers.map(compare_one, workloads), strict=True)


def show(title, row, own, peers, peak):
    """Prints a row, and returns it with its warm and first-run ratios to the fastest peers."""
    nobody = {"none": timing.Timing(*[math.nan] * 3)}
    name, peer = min((peers or nobody).items(), key=lambda item: item[1].warm)
    ours, ratio = (
        (f"{own.first:.1f}", _format_milliseconds(own), f"{own.peak:.1f}"),
        peer.warm / own.warm,
    )
    first = min(one.first for one in (peers or nobody).values()) / own.first
    theirs = name, _format_milliseconds(peer), f"{peer.peak:.1f}", f"{ratio:.2f}", f"{first:.2f}"
    share = f"{own.operations / own.warm / peak:.0%}" if own.operations else ""
    common.show(*(cells := (title, row, *ours, *theirs, share, own.profile)))
    return cells, ratio, first


def main():
    options, ratios, rows = parse(), collections.defaultdict(list), [COLUMNS]
    with tempfile.TemporaryDirectory() as temporary:
        common.use_compilation_cache(Path(temporary, "xla"))
        options.lock = Path(temporary, "lock")
        machine, peak, options.weights = run_in_subprocess(
            timing.describe_machine, Path(temporary), options.dtype
        )
        print(f"{machine}, {options.dtype}: matrix products peak at {peak / 1e9:,.0f} GFLOP/s.")
        common.print_header(*COLUMNS)
        for workload, compared in compare_all(
            [WORKLOADS[n] for n in options.only], options, Path(temporary)
        ):
            group = "FewSOME and NeuTraL AD" if workload.trains else "Detector"
            for row, own, peers in compared:
                cells, *both = show(workload.title, row, own, peers, peak)
                rows.append(cells)
                for name in ("All", group):
                    ratios[f"{name}, beside the fastest in each row"].append(both)
                for name, peer in peers.items():
                    ratios[name].append((peer.warm / own.warm, peer.first / own.first))
    common.print_header("Geometric means", "Rows", "Warm", "First run")
    for name, values in ratios.items():
        means = (f"{statistics.geometric_mean(each):.2f}" for each in zip(*values, strict=True))
        common.show(name, len(values), *means)
    if options.csv:
        with options.csv.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)


def _format_milliseconds(timed):
    return f"{1000 * timed.warm:,.{2 if timed.warm < 0.01 else 0}f}"


if __name__ == "__main__":
    main()
