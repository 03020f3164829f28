"""The parts of `torch.export` and of torch's symbolic shapes that have no public name."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo.source
import torch._guards
import torch._subclasses
import torch.utils._python_dispatch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

HigherOrderOperator = torch._ops.HigherOrderOperator
set_grad_enabled = torch._C._set_grad_enabled


def with_own_graph(program: ExportedProgram) -> ExportedProgram:
    """A program whose graph and tables of weights may be edited. The tensors are shared."""
    twin = copy.copy(program)
    twin._graph_module = copy.deepcopy(program.graph_module)
    twin._graph_signature = copy.deepcopy(program.graph_signature)
    twin._state_dict, twin._constants = dict(program.state_dict), dict(program.constants)
    return twin


def guard_function(program: ExportedProgram) -> Callable[..., None] | None:
    """What asserts the conditions that tracing assumed of the flat inputs, if there are any."""
    if not program._guards_code:
        return None
    return getattr(program.module(), "_guards_fn", None)


def shape_env_of(values: Sequence[Any]) -> ShapeEnv | None:
    for value in values:
        for size in value.shape if isinstance(value, torch.Tensor) else [value]:
            if isinstance(size, torch.SymInt):
                return size.node.shape_env
    return None


def example_sizes(shape_env: ShapeEnv) -> dict[Any, int]:
    """The value that each symbol had in the example inputs."""
    known = getattr(shape_env, "backed_var_to_val", None)
    known = shape_env.var_to_val if known is None else known
    return {symbol: int(value) for symbol, value in known.items()}


def new_fake_mode() -> Any:
    return torch._subclasses.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


def new_size(shape_env: ShapeEnv, name: str, example: int) -> Any:
    source = torch._dynamo.source.ConstantSource(name)
    symbol = shape_env.create_symbol(example, source, DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=example, source=source)


def primitive_in_aten(op: Any) -> Callable[..., Any] | None:
    """torch's decompositions end in `prims` operators, each of which has a definition in ATen."""
    return getattr(op, "impl_aten", None)


class _Bystander(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def formulas_for_tracing() -> Iterator[None]:
    """Some backward formulas read values, unless a dispatch mode shows that they are traced."""
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.PythonTLSSnapshot, False),
        _Bystander(),
    ):
        yield
