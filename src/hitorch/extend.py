"""Value types and primitives of your own, written with torch, under every transformation."""

from hitorch._extend.box import Box
from hitorch._extend.dataclass_types import hitype
from hitorch._extend.derived import (
    batch_from_expand,
    jvp_from_lin,
    linearize_from_jvp,
    vjp_from_jvp,
    vjp_from_lin,
)
from hitorch._extend.primitive import HiPrim
from hitorch._extend.rules import GradAccum, NullAccum
from hitorch._values.tangent_values import Zero, instantiate_zeros
from hitorch._values.types import HiType, MutableHiType, TensorType, register_hitype, typeof

__all__ = [
    "Box",
    "GradAccum",
    "HiPrim",
    "HiType",
    "MutableHiType",
    "NullAccum",
    "TensorType",
    "Zero",
    "batch_from_expand",
    "hitype",
    "instantiate_zeros",
    "jvp_from_lin",
    "linearize_from_jvp",
    "register_hitype",
    "typeof",
    "vjp_from_jvp",
    "vjp_from_lin",
]
