"""The agent, and the coordinator that drives each of its runs."""
