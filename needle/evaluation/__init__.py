"""Scoring an agent's calls against a suite of cases, for `needle eval`."""
