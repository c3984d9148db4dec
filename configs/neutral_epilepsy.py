"""NeuTraL AD on Epilepsy, from the UEA archive: each class against the rest.

python train.py --config=configs/neutral_epilepsy.py --workdir=runs/neutral_epilepsy \\
    --config.data.source=Epilepsy
"""

from fsjax.config import defaults


def get_config():
    config = defaults("neutral")
    config.model.network = "series"
    config.model.encoder_depth = 8
    config.model.latent = 128
    config.model.temperature = 0.2
    config.train.batch_fraction = 0.25
    return config
