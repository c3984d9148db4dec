"""Where the time of a call goes, from JAX's profiler."""

import collections
import re
import tempfile
import time
from pathlib import Path

import jax

KINDS = {
    "products": r"ynn|dot|conv(?!ert)|gemm|cudnn",
    "waiting": r"all-reduce|psum",
    "copies": r"copy|transpose|concatenate|pad|slice|gather|^(wrapped_)?broadcast",
    "sorting": r"sort|custom-call",
    "elementwise": "",
}


def summarize_profile(work):
    """The shares of the time, in %. "host" is when no device runs an operation."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            began = time.perf_counter()
            work()
            wall = 1e9 * (time.perf_counter() - began)
        profile = jax.profiler.ProfileData.from_file(
            str(next(Path(directory).rglob("*.xplane.pb")))
        )
    spans, taken = [], collections.Counter()
    for event in (e for plane in profile.planes for line in plane.lines for e in line.events):
        name = dict(event.stats).get("hlo_op", "while")
        if not name.startswith(("while", "call", "cond")):  # These contain other operations.
            spans.append((event.start_ns, event.end_ns))
            kind = next(kind for kind, names in KINDS.items() if re.search(names, name))
            taken[kind] += event.duration_ns
    busy = reached = 0
    for start, end in sorted(spans):
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
    shares = {kind: part / taken.total() * busy / wall for kind, part in taken.items()}
    ranked = collections.Counter(shares | {"host": 1 - busy / wall}).most_common()
    return ", ".join(f"{kind} {100 * share:.0f}" for kind, share in ranked if share >= 0.05)
