"""NeuTraL AD on the pixels of Fashion-MNIST: each class against the rest.

python train.py --config=configs/neutral_fashion_mnist.py --workdir=runs/neutral_fashion_mnist
"""

from fsjax.config import defaults


def get_config():
    config = defaults("neutral")
    config.data.source = "tfds:fashion_mnist"
    config.model.network = "image"
    config.model.form = "multiplicative"
    config.model.transformations = 15
    config.model.latent = 64
    config.train.batch_size = 512
    config.train.weight_decay = 0.0
    config.train.epochs = 20
    config.train.halve_every = 10
    return config
