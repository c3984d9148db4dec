"""NeuTraL AD on Thyroid, from ODDS.

python train.py --config=configs/neutral_thyroid.py --workdir=runs/neutral_thyroid \\
    --config.data.source=thyroid.mat
"""

from fsjax.config import defaults


def get_config():
    config = defaults("neutral")
    # The published protocol trains on the first half of the normal rows.
    config.data.shuffle = False
    config.model.mask_width = 24
    config.model.encoder_width = 24
    config.model.latent = 24
    config.train.epochs = 200
    return config
