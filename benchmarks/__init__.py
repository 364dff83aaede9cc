"""Benchmarks of Needle against baseline implementations. See `benchmarks/run --help`."""
