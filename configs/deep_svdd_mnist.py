"""Deep SVDD on MNIST, trained on all of each class. For colour, set model.size to "large".

python train.py --config=configs/deep_svdd_mnist.py --workdir=runs/deep_svdd_mnist
"""

from fsjax.config import defaults


def get_config():
    config = defaults("deep_svdd")
    config.data.source = "tfds:mnist"
    config.model.size = "small"
    return config
