"""The researcher's front end: a config in, a table of results out."""

from fsjax.experiment.running import train
from fsjax.experiment.stored import evaluate, save

__all__ = ["evaluate", "save", "train"]
