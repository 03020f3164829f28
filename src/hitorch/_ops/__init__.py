"""Lowerings: pure functions from arrays to arrays, one module per operator family."""
