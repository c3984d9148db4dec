"""The one table of speed: `python -m benchmarks.throughput`."""
