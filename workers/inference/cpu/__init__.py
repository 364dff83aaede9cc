"""Optimizations for a CPU. Each checks for itself whether it applies, so callers never branch."""
