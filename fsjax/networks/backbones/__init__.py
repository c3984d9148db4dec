"""Pretrained backbones, one per file."""
