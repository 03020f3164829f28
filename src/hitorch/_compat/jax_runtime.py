"""Facts about JAX's runtime that it does not publish."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import core, xla_bridge

# Asking any public question about devices would start the backend, after which
# `jax.distributed.initialize` fails and forking is unsafe.
backend_is_initialized = xla_bridge.backends_are_initialized


def outside_jax_traces() -> contextlib.AbstractContextManager[None]:
    """Eager torch code may run inside somebody's `jax.jit`, and must still get concrete arrays.

    Nor may the mesh of `jax.set_mesh` apply, which would decide where each program runs.
    """
    return core.eval_context() if jax.sharding.get_abstract_mesh().empty else _outside_meshes()


@contextlib.contextmanager
def _outside_meshes() -> Iterator[None]:
    with core.eval_context(), jax.set_mesh(None):
        yield


def uncommitted(array: Any) -> jax.Array:
    """An array on one device, free to move to where a program runs, as a fresh upload is."""
    return type(array)(array.aval, array.sharding, [array], committed=False)
