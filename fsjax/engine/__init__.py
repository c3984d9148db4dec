"""Trains and scores populations of runs. Knows no method by name."""
