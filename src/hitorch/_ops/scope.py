"""The JAX settings under which lowerings are traced. The user's own stay as they are."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import AxisType, Mesh

from hitorch._compat.torch_dispatch import float32_matmul_precision

_PRECISIONS = {"tf32": "high", "bf16": "default"}


@functools.cache
def with_auto_axes(mesh: Any) -> Any:
    """A concrete or abstract mesh whose Explicit axes are left to XLA, as lowerings expect."""
    kinds = tuple(AxisType.Auto if each is AxisType.Explicit else each for each in mesh.axis_types)
    if isinstance(mesh, Mesh):
        return Mesh(mesh.devices, mesh.axis_names, axis_types=kinds)
    return mesh.update_axis_types(dict(zip(mesh.axis_names, kinds, strict=True)))


def _auto_axes() -> contextlib.AbstractContextManager[Any]:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or not mesh.explicit_axes:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(with_auto_axes(mesh))


@contextlib.contextmanager
def lowering_scope() -> Iterator[None]:
    with (
        jax.enable_x64(True),
        _auto_axes(),
        jax.disable_jit(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision(_PRECISIONS.get(float32_matmul_precision(), "highest")),
    ):
        yield
