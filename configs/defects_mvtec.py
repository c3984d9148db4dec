"""The patch memory of `fsjax.Detector`, on a category of MVTec AD or a directory of them.

python train.py --config=configs/defects_mvtec.py --workdir=runs/defects_mvtec \
    --config.data.source=DIR
"""

from fsjax.config import defaults


def get_config():
    config = defaults("defect_memory")
    config.data.shots = 8
    config.data.image_size = 448
    return config
