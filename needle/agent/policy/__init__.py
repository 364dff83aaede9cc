"""Whether a call runs, and whether an answer is accepted. It does no I/O and runs no user code."""
