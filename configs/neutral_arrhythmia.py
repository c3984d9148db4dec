"""NeuTraL AD on Arrhythmia, from ODDS.

python train.py --config=configs/neutral_arrhythmia.py --workdir=runs/neutral_arrhythmia \\
    --config.data.source=arrhythmia.mat
"""

from fsjax.config import defaults


def get_config():
    config = defaults("neutral")
    # The published protocol trains on the first half of the normal rows.
    config.data.shuffle = False
    config.model.mask_width = 200
    config.model.batch_norm = True
    config.train.learning_rate = 5e-4
    config.train.epochs = 200
    config.train.halve_every = 100
    return config
