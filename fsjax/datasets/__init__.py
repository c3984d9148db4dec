"""Labelled sets and their one-class splits, and `images` to read a picture. Imports no JAX."""

from fsjax.io import images

__all__ = ["images"]
