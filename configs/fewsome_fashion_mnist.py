"""FewSOME on Fashion-MNIST: the paper's table of ten classes by ten seeds.

python train.py --config=configs/fewsome_fashion_mnist.py --workdir=runs/fewsome_fashion_mnist
"""

from fsjax.config import defaults


def get_config():
    config = defaults("fewsome")
    config.seeds = tuple(range(10))
    config.data.source = "tfds:fashion_mnist"
    config.data.shots = 30
    return config
