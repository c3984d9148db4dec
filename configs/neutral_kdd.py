"""NeuTraL AD on the 10 percent file of KDD Cup 1999, where attacks are the normal class.

python train.py --config=configs/neutral_kdd.py --workdir=runs/neutral_kdd \\
    --config.data.source=kddcup.data_10_percent.gz
"""

from fsjax.config import defaults


def get_config():
    config = defaults("neutral")
    config.model.form = "multiplicative"
    config.model.scaling = "numbers"
    config.train.batch_size = 1000
    config.train.learning_rate = 5e-4
    config.train.weight_decay = 0.0
    config.train.epochs = 10
    return config
