"""Factorizations and solvers. JAX maps them to LAPACK, cuSOLVER or plain XLA, by platform."""
