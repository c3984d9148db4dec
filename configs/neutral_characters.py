"""NeuTraL AD on CharacterTrajectories, from the UEA archive: each class against the rest.

python train.py --config=configs/neutral_characters.py --workdir=runs/neutral_characters \\
    --config.data.source=CharacterTrajectories
"""

from fsjax.config import defaults


def get_config():
    config = defaults("neutral")
    config.data.length = 182
    config.model.network = "series"
    config.model.form = "multiplicative"
    config.model.encoder_depth = 8
    config.model.latent = 64
    config.train.batch_fraction = 0.25
    return config
