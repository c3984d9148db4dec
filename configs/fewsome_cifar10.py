"""FewSOME on CIFAR-10: the paper's table of ten classes by ten seeds.

python train.py --config=configs/fewsome_cifar10.py --workdir=runs/fewsome_cifar10
"""

from fsjax.config import defaults


def get_config():
    config = defaults("fewsome")
    config.seeds = tuple(range(10))
    config.data.source = "tfds:cifar10"
    config.data.shots = 30
    config.train.epochs = 50  # Chosen on the validation split; see docs/papers.md.
    return config
