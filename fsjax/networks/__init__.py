"""Flax Linen modules and their pretrained weights.

Variables fall in four collections: `params` are trained, `frozen` are constants, `batch_stats`
are running statistics, and `prepared` is whatever scoring derives from the others ahead of time.
"""
