"""FewSOME on MNIST: the paper's table of ten classes by ten seeds.

python train.py --config=configs/fewsome_mnist.py --workdir=runs/fewsome_mnist
"""

from fsjax.config import defaults


def get_config():
    config = defaults("fewsome")
    config.seeds = tuple(range(10))
    config.data.source = "tfds:mnist"
    config.data.shots = 30
    return config
