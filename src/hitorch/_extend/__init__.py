"""Types and primitives that users define."""
