"""The agent loop: generate a turn, decide each call, run it and feed the results back."""
