"""The mesh of `with mesh:`, which JAX has deprecated and older programs still use."""

from typing import Any

from jax._src import mesh


def entered_mesh() -> Any:
    """An empty mesh outside such a block."""
    return mesh.thread_resources.env.physical_mesh
