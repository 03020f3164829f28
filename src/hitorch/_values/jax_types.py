"""The adapter to `jax.experimental.hijax`: a user's value as one JAX value with one type."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from hitorch._compat.hijax import (
    JaxPrimitive,
    JaxType,
    JaxZero,
    instantiate_jax_zeros,
    register_jax_type,
)
from hitorch._compat.jax_primitives import batch_in_front
from hitorch._compat.jax_runtime import array_type
from hitorch._dtypes import torch_dtype
from hitorch._values.structure import gradient_positions, tensor_types
from hitorch._values.types import HiType, TensorType


def tensor_type(like: Any) -> TensorType:
    return TensorType(like.shape, torch_dtype(like.dtype))


def _tangent(ty: HiType) -> HiType:
    """A type that is only ever a tangent need not say that it is its own."""
    return ty if type(ty).to_tangent_aval is HiType.to_tangent_aval else ty.to_tangent_aval()


class JaxValue:
    """What `to_jax` makes of a value of a user's type. `from_jax` gives that value back."""

    __slots__ = ("arrays", "ty")

    def __init__(self, ty: HiType, arrays: Sequence[Any]) -> None:
        self.ty, self.arrays = ty, tuple(arrays)

    def __repr__(self) -> str:
        return f"JaxValue({self.ty.str_short()}, {list(self.arrays)})"


class ValueType(JaxType):
    def __init__(self, ty: HiType, components: Sequence[Any] | None = None) -> None:
        self.ty = ty
        self._components = tuple(components or (array_type(each.struct) for each in ty.lo_ty()))

    def __hash__(self) -> int:
        return hash(self.ty)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ValueType) and self.ty == other.ty

    # JAX asks these of whatever it maps or branches on.
    shape = property(lambda self: self._components[0].shape)
    ndim = property(lambda self: self._components[0].ndim)
    sharding = property(lambda self: self._components[0].sharding)
    mat = property(lambda self: self._components[0].mat)

    def str_short(self, *args: Any, **kwargs: Any) -> str:
        return self.ty.str_short()

    __repr__ = str_short

    def lo_ty(self) -> list[Any]:
        return list(self._components)

    def lower_val(self, value: JaxValue) -> list[Any]:
        return list(value.arrays)

    def raise_val(self, *arrays: Any) -> JaxValue:
        # `scan` puts its stacked results together with the type of one slice.
        is_stacked = arrays[0].ndim > self.ndim
        return JaxValue(self.inc_rank(len(arrays[0]), 0).ty if is_stacked else self.ty, arrays)

    def to_tangent_aval(self) -> Any:
        return jax_type(_tangent(self.ty))

    def vspace_zero(self) -> Any:
        return pack(self.ty, [jnp.zeros(each.shape, each.dtype) for each in self._components])

    def vspace_add(self, x: Any, y: Any) -> Any:
        return pack(self.ty, list(map(jnp.add, unpack(x), unpack(y))))

    def leading_axis_spec(self) -> int:
        return 0

    def dec_rank(self, size: int, axis: int | None) -> "ValueType":
        return self._remapped(core.mapped_aval, self.ty.dec_rank, size, axis)

    def inc_rank(self, size: int, axis: int | None) -> "ValueType":
        return self._remapped(core.unmapped_aval, self.ty.inc_rank, size, axis)

    def _remapped(self, change: Any, rule: Any, size: int, axis: int | None) -> "ValueType":
        """JAX maps every component along one axis, whatever the type's own rule would do."""
        if axis is None:
            return self
        components = [change(size, axis, each) for each in self._components]
        types = list(map(tensor_type, components))
        ty = rule(size, axis or self.ty.leading_axis_spec())
        is_right = list(ty.lo_ty()) == types
        return ValueType(ty if is_right else self.ty.with_components(types), components)


register_jax_type(JaxValue, lambda value: ValueType(value.ty, list(map(jax.typeof, value.arrays))))


def jax_type(ty: HiType) -> Any:
    return array_type(ty.struct) if type(ty) is TensorType else ValueType(ty)


def type_of_jax_value(value: Any) -> HiType | None:
    """The user's type behind a JAX value or tracer, if there is one."""
    if isinstance(value, JaxValue):
        return value.ty
    aval = jax.typeof(value) if isinstance(value, jax.core.Tracer) else None
    return aval.ty if isinstance(aval, ValueType) else None


class _Regrouping(JaxPrimitive):
    """Moves tangents about as it does values, with `push` and its transpose `pull`."""

    push: Callable[..., Any]
    pull: Callable[..., Any]

    def jvp(self, primals: Any, tangents: Any) -> Any:
        return self(*primals), self.push(*tangents)

    def lin(self, nonzeros: Any, *primals: Any) -> Any:
        return self(*primals), None

    vjp_fwd = lin

    def linearized(self, residuals: Any, *tangents: Any) -> Any:
        return self.push(*tangents)

    def vjp_bwd(self, residuals: Any, cotangent: Any, *accumulators: Any) -> None:
        self.transpose(cotangent, *accumulators)

    def transpose(self, cotangent: Any, *accumulators: Any) -> None:
        for accumulator, each in zip(accumulators, self.pull(cotangent), strict=True):
            if hasattr(accumulator, "accum") and not isinstance(each, JaxZero):
                accumulator.accum(each)

    def _gathered(self, ty: HiType, items: Sequence[Any]) -> Any:
        """The tangent of a value, from those of its tensors."""
        parts = [instantiate_jax_zeros(items[n]) for n in gradient_positions(ty)]
        return pack(_tangent(ty), parts)

    def _scattered(self, ty: HiType, tangent: Any, avals: Sequence[Any]) -> tuple[Any, ...]:
        parts = {}
        if not isinstance(tangent, JaxZero):
            parts = dict(zip(gradient_positions(ty), unpack(tangent), strict=True))
        return tuple(parts.get(n, JaxZero(each.to_tangent_aval())) for n, each in enumerate(avals))


class Pack(_Regrouping):
    role = "pack"

    def __init__(self, aval: ValueType, in_avals: Sequence[Any]) -> None:
        self.in_avals, self.out_aval = tuple(in_avals), aval
        self.params = {"type": aval, "count": len(in_avals)}
        super().__init__()

    def expand(self, *arrays: Any) -> JaxValue:
        return JaxValue(self.out_aval.ty, arrays[: len(self.out_aval.lo_ty())])

    def push(self, *tangents: Any) -> Any:
        return self._gathered(self.out_aval.ty, tangents)

    def pull(self, cotangent: Any) -> Any:
        return self._scattered(self.out_aval.ty, cotangent, self.in_avals)

    def batch(self, axis: Any, arrays: Any, dims: Any) -> Any:
        if all(dim is None for dim in dims):
            return self(*arrays), None
        arrays = [batch_in_front(axis, *each) for each in zip(arrays, dims, strict=True)]
        return pack(self.out_aval.inc_rank(axis.size, 0).ty, arrays), 0


class Unpack(_Regrouping):
    role = "unpack"

    def __init__(self, aval: ValueType, with_carriers: bool) -> None:
        carriers = tensor_types(aval.ty)[len(aval.lo_ty()) :] if with_carriers else []
        self.in_avals = (aval,)
        self.out_aval = (*aval.lo_ty(), *(array_type(each.struct) for each in carriers))
        self.params = {"type": aval, "with_carriers": with_carriers}
        super().__init__()

    def expand(self, value: JaxValue) -> tuple[Any, ...]:
        carriers = self.out_aval[len(value.arrays) :]
        return *value.arrays, *(jnp.zeros(each.shape, each.dtype) for each in carriers)

    def push(self, tangent: Any) -> Any:
        return self._scattered(self.in_avals[0].ty, tangent, self.out_aval)

    def pull(self, cotangents: Any) -> Any:
        return (self._gathered(self.in_avals[0].ty, cotangents),)

    def batch(self, axis: Any, values: Any, dims: Any) -> Any:
        arrays = tuple(unpack(values[0], with_carriers=self.with_carriers))
        return arrays, (dims[0],) * len(arrays)


def pack(ty: HiType, arrays: Sequence[Any]) -> Any:
    """One JAX value from components, which carriers may follow. A tracer needs this primitive."""
    if type(ty) is TensorType:
        return arrays[0]
    avals = list(map(jax.typeof, arrays))
    return Pack(ValueType(ty, avals[: len(ty.lo_ty())]), avals)(*arrays)


def unpack(value: Any, *, with_carriers: bool = False) -> list[Any]:
    aval = jax.typeof(value)
    return list(Unpack(aval, with_carriers)(value)) if isinstance(aval, ValueType) else [value]
