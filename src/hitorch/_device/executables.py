"""Compiling the program of one eager operator."""

import collections
import hashlib
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from hitorch._compat.jax_runtime import outside_jax_traces
from hitorch._compat.xla import quick_compile_options
from hitorch._ops.checks import Failure, collect_checks
from hitorch._ops.scope import lowering_scope

_Value = TypeVar("_Value")

# Below this many elements, dispatch costs more than even unoptimized code does.
_TINY = 1024


class BoundedCache(collections.OrderedDict[Hashable, _Value], Generic[_Value]):
    """Forgets its oldest entry when full. A hit costs one dictionary look-up and no upkeep."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self._lock = threading.Lock()

    def add(self, key: Hashable, value: _Value) -> _Value:
        with self._lock:
            self[key] = value
            while len(self) > self.capacity:
                self.popitem(last=False)
        return value


# Different signatures often lower to one program: `add` and `add_`, or two dense layouts.
_by_program: weakref.WeakValueDictionary[bytes, jax.stages.Compiled] = weakref.WeakValueDictionary()


class Executable:
    """`compute`, compiled for arguments like `examples`. A call raises if a check fails.

    `home` is the sharding of each input that has no other, and None for JAX's default device. XLA
    chooses the sharding of each output that has none.
    """

    def __init__(
        self,
        compute: Callable[..., list[Any]],
        examples: Sequence[Any],
        in_shardings: Sequence[Any] = (),
        out_shardings: Sequence[Any] | None = None,
        home: Any = None,
    ) -> None:
        self._failures: list[Failure] = []

        def operator(*inputs: Any) -> tuple[list[Any], Any]:
            with collect_checks() as checks:
                outputs = compute(*inputs)
            self._failures = checks.failures
            return outputs, checks.first_failure()

        wanted = home if out_shardings is None else list(out_shardings)
        self._jitted = jax.jit(operator, keep_unused=True, out_shardings=(wanted, home))
        structs = [
            jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding or home)
            for each, sharding in itertools.zip_longest(examples, in_shardings)
        ]
        with lowering_scope(), outside_jax_traces():
            lowered = self._jitted.lower(*structs)
            identity = lowered.as_text() + str(lowered.out_tree)
            if home is not None:
                # The text does not say which devices the program is for.
                devices = home.mesh.devices.flat if hasattr(home, "mesh") else home.device_set
                identity += repr((home, in_shardings, wanted, list(devices)))
            digest = hashlib.sha256(identity.encode()).digest()
            compiled = _by_program.get(digest)
            if compiled is None:
                arrays = [*structs, *jax.tree.leaves(lowered.out_info)]
                tiny = all(math.prod(each.shape) <= _TINY for each in arrays)
                compiled = lowered.compile(quick_compile_options() if tiny else None)
                _by_program[digest] = compiled
        self._compiled = compiled
        self._takes_host_values = not all(isinstance(each, jax.Array) for each in examples)

    @property
    def output_shardings(self) -> list[Any]:
        return self._compiled.output_shardings[0]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            if self._takes_host_values:
                with jax.enable_x64(True):
                    outputs, failed = self._compiled(*inputs)
            else:
                outputs, failed = self._compiled(*inputs)
        except ValueError:
            # An input is laid out otherwise, which `jax.jit` compiles for.
            with lowering_scope(), outside_jax_traces():
                outputs, failed = self._jitted(*inputs)
        if failed is not None and (index := int(np.asarray(failed))) >= 0:
            raise self._failures[index].exception()
        return outputs
