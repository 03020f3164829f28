"""`hitorch.jit`: a cache of the boundary's programs, and running them as XLA executables."""
