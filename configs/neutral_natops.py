"""NeuTraL AD on NATOPS, from the UEA archive: each class against the rest.

python train.py --config=configs/neutral_natops.py --workdir=runs/neutral_natops \\
    --config.data.source=NATOPS
"""

from fsjax.config import defaults


def get_config():
    config = defaults("neutral")
    config.model.network = "series"
    config.model.form = "multiplicative"
    config.model.encoder_depth = 6
    config.model.latent = 64
    config.train.batch_fraction = 0.25
    return config
