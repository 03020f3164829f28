"""Turning a `torch.export.ExportedProgram` into JAX, StableHLO and files."""
