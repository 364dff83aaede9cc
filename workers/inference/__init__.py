"""The inference actor: the only code that imports MLX, and only on its own thread."""
