"""Benchmarks of the forward pass on a GPU, on random weights."""
