"""NeuTraL AD on frozen features of CIFAR-10: ResNet-18's, where the paper has ResNet-152's.

python train.py --config=configs/neutral_cifar10_features.py --workdir=runs/neutral_cifar10_features
"""

from fsjax.config import defaults


def get_config():
    config = defaults("neutral")
    config.data.source = "tfds:cifar10"
    config.features.name = "resnet18"
    config.features.size = 224
    config.model.network = "features"
    config.model.scaling = "unit"
    config.model.form = "multiplicative"
    config.model.transformations = 15
    config.model.latent = 256
    config.train.batch_size = 500
    config.train.learning_rate = 2e-4
    config.train.weight_decay = 0.0
    config.train.epochs = 40
    config.train.halve_every = 20
    return config
