"""The actor that owns a session store's SQLite file."""
