"""Seeded stress tests. Each asserts its invariants and returns its metrics."""
