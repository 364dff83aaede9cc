"""Finding, downloading and loading a model's weights."""
