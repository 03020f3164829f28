"""XLA's compiler options, whose names come and go between JAX releases."""

import functools
from typing import Any

import jax

_QUICK_CPU_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
}


@functools.cache
def quick_compile_options() -> dict[str, Any]:
    """Options that trade the speed of the code for that of the compiler, where there are any."""
    if jax.default_backend() != "cpu":
        return {}
    lowered = jax.jit(lambda: 0).lower()
    known = {}
    for name, value in _QUICK_CPU_OPTIONS.items():
        try:
            lowered.compile({name: value})
        except jax.errors.JaxRuntimeError:
            continue
        known[name] = value
    return known
