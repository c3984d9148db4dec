"""NeuTraL AD on SpokenArabicDigits, from the UEA archive: each class against the rest.

python train.py --config=configs/neutral_arabic_digits.py --workdir=runs/neutral_arabic_digits \\
    --config.data.source=SpokenArabicDigits
"""

from fsjax.config import defaults


def get_config():
    config = defaults("neutral")
    config.data.length = 50
    config.model.network = "series"
    config.model.encoder_depth = 6
    config.train.batch_fraction = 0.25
    return config
