"""The built-in web tools: `webfetch` and `search`."""
