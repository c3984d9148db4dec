"""NeuTraL AD with latent outlier exposure, on a sample of Thyroid of which a tenth is anomalous.

python train.py --config=configs/neutral_thyroid_exposure.py --workdir=runs/exposure \\
    --config.data.source=thyroid.mat
"""

from fsjax.config import defaults


def get_config():
    config = defaults("neutral")
    config.data.shots = 450
    config.data.contamination = 0.1
    config.model.update({"mask_width": 24, "encoder_width": 24, "latent": 24})
    config.model.anomaly_share = 0.1
    config.train.epochs = 200
    config.sweep.exposure = ("none", "hard", "soft")  # "none" is blind training.
    return config
