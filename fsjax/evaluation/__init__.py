"""Metrics, calibration and tables of results."""
