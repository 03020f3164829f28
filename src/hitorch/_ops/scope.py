"""The JAX settings under which lowerings are traced. The user's own stay as they are."""

import contextlib
from collections.abc import Iterator

import jax

from hitorch._compat.torch_dispatch import float32_matmul_precision

_PRECISIONS = {"tf32": "high", "bf16": "default"}


@contextlib.contextmanager
def lowering_scope() -> Iterator[None]:
    with (
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision(_PRECISIONS.get(float32_matmul_precision(), "highest")),
    ):
        yield
