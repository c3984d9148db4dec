"""A variant of FewSOME, not the paper's: only the head trains, and VGG-3 runs once for all runs.

python train.py --config=configs/fewsome_frozen.py --workdir=runs/fewsome_frozen
"""

from fsjax.config import defaults


def get_config():
    config = defaults("fewsome")
    config.seeds = (0, 1, 2)
    config.data.source = "tfds:mnist"
    config.data.shots = 30
    config.model.frozen_layers = 7
    config.model.scorer = "ridge"
    return config
