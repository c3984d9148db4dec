"""The nearest of a few photos' DINOv2 patches, on a category of MVTec AD or a directory of them.

python train.py --config=configs/memory_mvtec.py --workdir=runs/memory_mvtec \
    --config.data.source=DIR
"""

from fsjax.config import defaults


def get_config():
    config = defaults("patch_memory")
    config.data.shots = 4
    config.data.image_size = 448
    config.features.size = 448
    config.features.rotations = True
    config.model.whole_weight = 0.25
    return config
