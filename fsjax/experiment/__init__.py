"""The researcher's front end: a config in, a table of results out."""

from fsjax.experiment.reports import report
from fsjax.experiment.suites import evaluate, load_run, save, train

__all__ = ["evaluate", "load_run", "report", "save", "train"]
