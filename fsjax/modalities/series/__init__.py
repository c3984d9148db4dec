"""Whole multivariate time series."""
