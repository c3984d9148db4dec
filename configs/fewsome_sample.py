"""FewSOME on the Fashion-MNIST sample that ships with fsjax: a first run, in under a minute.

python train.py --config=configs/fewsome_sample.py --workdir=runs/fewsome_sample
"""

from fsjax.config import defaults


def get_config():
    config = defaults("fewsome")
    config.seeds = (0,)
    config.data.source = "sample"
    config.data.shots = 30
    return config
