"""Your own implementation of an operator or a torch function, for tensors on the device."""

import functools
from collections.abc import Callable
from typing import Any

import hitorch
from hitorch.torchax import _random
from hitorch.torchax._crossing import jax_layer
from hitorch.torchax._environment import default_env
from hitorch.torchax._overrides import override

__all__ = ["register_torch_dispatch_op", "register_torch_function_op"]


def _with_key(impl: Callable[..., Any]) -> Callable[..., Any]:
    """The keys that `impl` asks of the environment follow from one that is drawn for each call."""

    def keyed(key: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _random.drawing_from(key):
            return impl(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        return jax_layer(keyed)(hitorch.from_jax(_random.next_key()), *args, **kwargs)

    return call


def register_torch_dispatch_op(
    aten_op: Any,
    impl_callable: Callable[..., Any],
    is_jax_function: bool = True,
    is_user_defined: bool = False,
    needs_env: bool = False,
    is_view_op: bool = False,
) -> Callable[..., Any]:
    """`impl_callable` works on arrays, or on tensors if it is no JAX function. It is returned."""
    impl = functools.partial(impl_callable, env=default_env()) if needs_env else impl_callable
    if is_jax_function:
        impl = _with_key(impl) if needs_env else jax_layer(impl)
    override(aten_op, impl, can_write=not is_jax_function)
    return impl_callable


def register_torch_function_op(
    torch_func: Any,
    impl_callable: Callable[..., Any],
    is_jax_function: bool = True,
    is_user_defined: bool = False,
    needs_env: bool = False,
    is_view_op: bool = False,
) -> Callable[..., Any]:
    """The same for a function, such as `torch.nn.functional.scaled_dot_product_attention`."""
    return register_torch_dispatch_op(
        torch_func, impl_callable, is_jax_function, is_user_defined, needs_env, is_view_op
    )
