"""Distances from normal references: of whole examples, and of the patches of an image."""
