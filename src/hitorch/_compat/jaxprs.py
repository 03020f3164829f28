"""Cutting programs out of a jaxpr, whose classes JAX reshapes from release to release."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend import core

_placeholder = core.Primitive("hitorch_placeholder")
_placeholder.def_abstract_eval(lambda *, index, shape, dtype: jax.core.ShapedArray(shape, dtype))


def placeholder(index: int, struct: jax.ShapeDtypeStruct) -> jax.Array:
    """An input found in the middle of a trace. JAX wants all arguments before it starts."""
    return _placeholder.bind(index=index, shape=struct.shape, dtype=struct.dtype)


def is_variable(atom: Any) -> bool:
    return not isinstance(atom, core.Literal)


class Graph:
    """A traced function of no arguments, whose inputs are its placeholders."""

    def __init__(self, fn: Callable[[], Sequence[Any]]) -> None:
        closed = jax.make_jaxpr(fn)()
        self._jaxpr = closed.jaxpr
        self._constants = dict(zip(self._jaxpr.constvars, closed.consts, strict=True))
        self.equations = list(self._jaxpr.eqns)
        self.outputs = list(self._jaxpr.outvars)
        self.placeholders: dict[int, Any] = {}
        self.position_of_placeholder: dict[int, int] = {}
        for position, equation in enumerate(self.equations):
            if equation.primitive is _placeholder:
                self.placeholders[equation.params["index"]] = equation.outvars[0]
                self.position_of_placeholder[equation.params["index"]] = position

    def slice(self, outputs: Sequence[Any], given: Collection[Any]) -> tuple[list[Any], set[Any]]:
        """The equations that lead from `given` to `outputs`, and every variable that they use."""
        needed = set(filter(is_variable, outputs))
        kept = []
        for equation in reversed(self.equations):
            if equation.primitive is _placeholder:
                continue
            if any(var in needed and var not in given for var in equation.outvars):
                kept.append(equation)
                needed.update(filter(is_variable, equation.invars))
        return kept[::-1], needed

    def function(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., list[Any]]:
        equations, needed = self.slice(outputs, set(inputs))
        constants = {var: value for var, value in self._constants.items() if var in needed}
        jaxpr = core.Jaxpr(
            [],
            [*constants, *inputs],
            list(outputs),
            equations,
            self._jaxpr.effects,
            self._jaxpr.debug_info.with_unknown_names(),
        )
        return lambda *arrays: jax.core.eval_jaxpr(jaxpr, (), *constants.values(), *arrays)
