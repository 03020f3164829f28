"""The names of `jax.experimental.hijax`, which differ between releases."""

from typing import Any

from jax.experimental import hijax

# JAX 0.11 renamed the base class.
JaxPrimitive: Any = getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive
JaxType: Any = hijax.HiType
JaxZero: Any = hijax.Zero
register_jax_type = hijax.register_hitype
instantiate_jax_zeros = hijax.instantiate_zeros
