"""Checkpoints: a JSON manifest of the state's structure, and its arrays in Orbax's format."""
