"""NeuTraL AD on KDDRev: KDD Cup 1999 with ordinary traffic as the normal class.

python train.py --config=configs/neutral_kddrev.py --workdir=runs/neutral_kddrev \\
    --config.data.source=kddcup.data_10_percent.gz
"""

from fsjax.config import defaults


def get_config():
    config = defaults("neutral")
    config.data.reverse = True
    config.model.form = "multiplicative"
    config.model.scaling = "numbers"
    config.train.batch_size = 1000
    config.train.learning_rate = 5e-4
    config.train.weight_decay = 0.0
    config.train.epochs = 30
    return config
