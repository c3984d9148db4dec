"""FewSOME on one category of MVTec AD, or on a directory of them.

python train.py --config=configs/fewsome_mvtec.py --workdir=runs/fewsome_mvtec \\
    --config.data.source=DIR
"""

from fsjax.config import defaults


def get_config():
    config = defaults("fewsome")
    config.seeds = tuple(range(10))
    config.oracle = True  # The paper reports the best epoch on the test set: a column of its own.
    config.data.shots = 60
    config.data.image_size = 128
    config.model.backbone = "resnet18"
    config.model.embedding_size = 0  # The 1,000 logits are the embedding.
    return config
