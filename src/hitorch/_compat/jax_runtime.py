"""Facts about JAX's runtime that it does not publish."""

from jax._src import core, xla_bridge

# Asking any public question about devices would start the backend, after which
# `jax.distributed.initialize` fails and forking is unsafe.
backend_is_initialized = xla_bridge.backends_are_initialized

# Eager torch code may run inside somebody's `jax.jit`, and must still get concrete arrays.
outside_jax_traces = core.eval_context
