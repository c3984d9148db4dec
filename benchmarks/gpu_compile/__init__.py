"""Compiles fsjax for GPUs on a machine that has none, and estimates the time of each program."""
