"""Evaluates the runs stored in a workdir, or saves one as a model, as `fsjax eval` does.

python eval.py --workdir=runs/sample [--config.data.source=DIR] [--config.data.test_limit=1000]
python eval.py --workdir=runs/sample --run=0 --save=model.fsjax
"""

import sys

from fsjax.experiment import commands

if __name__ == "__main__":
    commands.evaluate(sys.argv[1:])
