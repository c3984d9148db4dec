"""Times the host's share of FewSOME's MNIST table: `train.py` with the GPU's work left out.

The process imports, reads the data, traces and lowers every program, writes 100 models, and
computes the metrics. Compilation is left out too, as it is with a warm cache.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import common

TRAIN_ON_SIMULATED_GPU = """
import runpy, sys, jax
from benchmarks.simulation import simulate_gpu

def lower_program(function, shapes, donated):
    jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",))

with simulate_gpu(9.0, 60 << 30, lower_program):
    runpy.run_path("train.py", run_name="__main__")
"""


def main() -> None:
    parser = common.build_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    options: argparse.Namespace = parser.parse_args()
    common.print_header("Models kept", "Process, s", "Peak memory, GB")
    for keep_models in (True, False):
        measurements = []
        for _ in range(options.repeats):
            with tempfile.TemporaryDirectory() as workdir:
                flags = (
                    "--config=configs/fewsome_mnist.py",
                    f"--config.data.source={Path(options.data, 'mnist')}",
                    f"--config.engine.keep_models={keep_models}",
                    f"--workdir={workdir}",
                )
                measurements.append(common.time_process("-c", TRAIN_ON_SIMULATED_GPU, *flags))
        common.show(keep_models, *min(measurements))


if __name__ == "__main__":
    main()
