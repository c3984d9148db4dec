"""Labelled sets and their one-class splits, and `images` to read a picture. Imports no JAX."""

from fsjax.datasets.sources import from_arrays
from fsjax.io import images

__all__ = ["from_arrays", "images"]
