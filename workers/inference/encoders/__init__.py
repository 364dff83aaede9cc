"""The embedding and speech models, each with an actor of its own."""
