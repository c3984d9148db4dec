"""Trains, checkpoints and evaluates every run of a config, as `fsjax train` does.

python train.py --config=configs/fewsome_sample.py --workdir=runs/sample
"""

import sys

from fsjax.experiment import commands

if __name__ == "__main__":
    commands.train(sys.argv[1:])
