"""From a request to its prompt tokens, within the context window."""
