"""The recipe of `fsjax.Detector`, from 8 photos of each category of an industrial set.

python train.py --config=configs/defects_mvtec.py --workdir=runs/defects_mvtec \\
    --config.data.source=DIR
"""

from fsjax.config import defaults


def get_config():
    config = defaults("detector")
    config.data.shots = 8
    config.model.task = "defects"
    return config
