"""Run PyTorch on JAX/XLA. Importing this package adds the PyTorch device `jax`."""

from hitorch import _compat  # noqa: F401  (first, as it refuses unsupported versions)

# isort: split
from hitorch import debug
from hitorch._custom import register_lowering
from hitorch._device.install import install as _install
from hitorch._errors import FallbackWarning, TraceError, UnsupportedOperator

__version__ = "0.1.0"

__all__ = ["FallbackWarning", "TraceError", "UnsupportedOperator", "debug", "register_lowering"]

_install()
