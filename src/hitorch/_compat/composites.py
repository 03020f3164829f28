"""A `stablehlo.composite` that can be exported.

Before JAX 0.12, `lax.composite` fails to lower for several platforms or with symbolic shapes: it
does not pass the platform index and the sizes on to its decomposition. A call does, so this
primitive lowers a call and puts a composite in its place.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

_composite = core.Primitive("hitorch_composite")
_composite.multiple_results = True
_composite.def_impl(lambda *arrays, body, **_: core.jaxpr_as_fun(body)(*arrays))
_composite.def_abstract_eval(lambda *arrays, body, **_: body.out_avals)


def composite_call(
    fn: Callable[..., Sequence[Any]],
    arrays: Sequence[Any],
    name: str,
    version: int,
    attributes: dict[str, Any],
) -> list[Any]:
    """`fn(*arrays)`, where `fn` closes over no tracer. It has no derivative."""
    body = jax.make_jaxpr(fn)(*arrays)
    text = json.dumps(attributes)
    return _composite.bind(*arrays, body=body, name=name, version=version, attributes=text)


def _attribute(value: Any) -> Any:
    if isinstance(value, list):
        return ir.ArrayAttr.get([_attribute(each) for each in value])
    if isinstance(value, float):
        return ir.FloatAttr.get(ir.F64Type.get(), value)
    return mlir.ir_attribute(value)


def _lower(ctx: Any, *values: Any, body: Any, name: str, version: int, attributes: str) -> Any:
    results = mlir.core_call_lowering(ctx, *values, name=name, call_jaxpr=body)
    call = results[0].owner
    composite = stablehlo.CompositeOp(
        [each.type for each in call.results],
        list(call.operands),
        name=ir.StringAttr.get(name),
        decomposition=call.attributes["callee"],
        composite_attributes=ir.DictAttr.get(
            {key: _attribute(value) for key, value in json.loads(attributes).items()}
        ),
        version=mlir.i32_attr(version),
    )
    call.erase()
    return composite.results


def _batch(arrays: Any, axes: Any, *, body: Any, **_: Any) -> Any:
    """The name promises the operation on these shapes, so a batch of it is plain code."""
    results = jax.vmap(core.jaxpr_as_fun(body), tuple(axes))(*arrays)
    return results, [0] * len(results)


mlir.register_lowering(_composite, _lower)
batching.primitive_batchers[_composite] = _batch
