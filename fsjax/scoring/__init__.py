"""Scorers, which compare examples with stored normal ones, and post-processors of their outputs."""
