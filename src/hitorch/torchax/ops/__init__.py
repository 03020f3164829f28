"""Supplying operators, and converting single values."""
