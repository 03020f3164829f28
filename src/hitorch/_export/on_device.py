"""Running an operator whose sizes are all known: on device tensors, as eager code would."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx import Node

from hitorch._compat.torch_dispatch import OpOverload, unobserved
from hitorch._compat.torch_export import formulas_for_tracing
from hitorch._device import host
from hitorch._device.inference import leaves, map_leaves
from hitorch._device.schemas import bind_arguments
from hitorch._device.tensors import on_device, tensor_from_array, traced_value
from hitorch._device.tracing import Trace, tracing
from hitorch._errors import UnsupportedOperator
from hitorch._export.gradients import with_backward
from hitorch._export.sizes import depends_on_data
from hitorch._ops.checks import collect_checks

# Takes tensors, and returns tensors and Nones in tuples and lists.
TorchFunction = Callable[..., Any]


def key_from_data(words: Any) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def may_draw(op: Any) -> bool:
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def draws(node: Node) -> bool:
    """Attention, dropout and the like count as random operators even where they are not."""
    op: Any = node.target
    if not may_draw(op):
        return False
    arguments = bind_arguments(op, node.args, node.kwargs)
    is_off = arguments.get("train") is False or arguments.get("training") is False
    return not is_off and arguments.get("dropout_p") != 0


class _OperatorTrace(Trace):
    is_within_operator = True

    def __init__(self, key: jax.Array | None) -> None:
        self._key, self._draws = key, 0

    def host_tensor(self, tensor: torch.Tensor) -> Any:
        return host.to_numpy(tensor)

    def random_word(self, generator: torch.Generator) -> Any:
        if self._key is None:
            raise UnsupportedOperator("it draws random numbers, but is not tagged as doing so")
        self._draws += 1
        return jax.random.bits(jax.random.fold_in(self._key, self._draws), (), np.uint64)

    def read_outer(self, buffer: Any) -> jax.Array:
        raise UnsupportedOperator("it reads a tensor that is not among its arguments")

    def needs_value(self, action: str) -> Exception:
        return depends_on_data()


def _to_array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return traced_value(value) if on_device(value) else jnp.asarray(host.to_numpy(value))


def run_on_device(fn: TorchFunction, arrays: Sequence[Any], key: jax.Array | None) -> Any:
    with tracing(_OperatorTrace(key)), torch.inference_mode(False), unobserved():
        return map_leaves(_to_array, fn(*map(tensor_from_array, arrays)))


def run_with_autograd(fn: TorchFunction, arrays: Sequence[Any], key: jax.Array | None) -> Any:
    """For JAX to differentiate as PyTorch does. Checks are left to the run that gives the values.

    JAX's own derivative of a lowering would differ at ties and kinks, and know nothing of a padding
    index or of the backward formula of a custom operator.
    """

    def forward(key: Any, *arrays: Any) -> Any:
        with collect_checks():
            return run_on_device(fn, arrays, key)

    def backward(inputs: Sequence[Any], wanted: tuple[int, ...], cotangents: Any) -> list[Any]:
        key, *arrays = inputs if has_key else (None, *inputs)
        reached = [n for n, each in enumerate(cotangents) if each is not None]
        pull_back = _pull_back(fn, len(arrays), [n - has_key for n in wanted], reached)
        # JAX's cotangent of a complex number is the conjugate of PyTorch's.
        given = [jnp.conj(cotangents[n]) for n in reached]
        found = run_with_autograd(pull_back, [*arrays, *given], key)
        return [None if each is None else jnp.conj(each) for each in found]

    has_key = key is not None
    if has_key:
        return with_backward(forward, backward, [key, *arrays])
    return with_backward(lambda *arrays: forward(None, *arrays), backward, arrays)


def _pull_back(fn: TorchFunction, count: int, wanted: list[int], reached: list[int]) -> Any:
    def pull_back(*tensors: torch.Tensor) -> list[Any]:
        inputs, cotangents = tensors[:count], tensors[count:]
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            variables = [inputs[n].requires_grad_() for n in wanted]
            results = [each for each in leaves(fn(*inputs)) if each is not None]
        pairs = [(results[n], each) for n, each in zip(reached, cotangents, strict=True)]
        pairs = [pair for pair in pairs if pair[0].requires_grad]
        if not pairs:
            return [None] * len(wanted)
        outputs, grads = zip(*pairs, strict=True)
        options = {"create_graph": is_differentiated, "allow_unused": True}
        with formulas_for_tracing():
            return list(torch.autograd.grad(outputs, variables, grads, **options))

    return pull_back
