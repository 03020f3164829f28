"""JAX's transformations, with JAX's signatures, for torch functions."""

from hitorch._func.control_flow import CondSum, cond, fori_loop, scan, while_loop
from hitorch._func.forward import jvp, linearize
from hitorch._func.pullback import DontWant, GradValue
from hitorch._func.rematerialize import checkpoint_name, remat
from hitorch._func.reverse import grad, value_and_grad, vjp
from hitorch._func.scanned import ScannedLayers
from hitorch._func.spmd import shard_map
from hitorch._func.unsaved import NotSaveable
from hitorch._func.vectorize import vmap

__all__ = [
    "CondSum",
    "DontWant",
    "GradValue",
    "NotSaveable",
    "ScannedLayers",
    "checkpoint_name",
    "cond",
    "fori_loop",
    "grad",
    "jvp",
    "linearize",
    "remat",
    "scan",
    "shard_map",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
