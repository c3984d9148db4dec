"""NeuTraL AD on RacketSports, from the UEA archive: each class against the rest.

python train.py --config=configs/neutral_racket_sports.py --workdir=runs/neutral_racket_sports \\
    --config.data.source=RacketSports
"""

from fsjax.config import defaults


def get_config():
    config = defaults("neutral")
    config.model.network = "series"
    config.model.form = "feed_forward"
    config.model.encoder_depth = 5
    config.model.latent = 64
    config.train.batch_fraction = 0.25
    return config
