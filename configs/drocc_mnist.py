"""DROCC on MNIST, trained on all of each class. For colour, set model.size to "large".

python train.py --config=configs/drocc_mnist.py --workdir=runs/drocc_mnist
"""

from fsjax.config import defaults


def get_config():
    config = defaults("drocc")
    config.data.source = "tfds:mnist"
    config.model.size = "small"
    return config
