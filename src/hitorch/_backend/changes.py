"""Every change that hitorch makes to torch.

`changes` lists and applies those of the import. `LATER_CHANGES` lists those that wait until a
feature is used. The changes to other libraries are in `_integrations/install.py`.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch.distributed as dist

from hitorch import _ops
from hitorch._backend import (
    accelerator,
    backward,
    dlpack,
    profiling,
    storage_methods,
    streams,
    tensor_methods,
    torch_module,
)
from hitorch._backend.constructors import Generator
from hitorch._backend.moved import open_earlier_files
from hitorch._compat import (
    torch_accelerator,
    torch_backend,
    torch_distributed,
    torch_engine,
    torch_profiler,
)
from hitorch._compat.torch_tracing import DEFAULT_COMPILER, compiling_for
from hitorch._dispatch import kernels
from hitorch._dispatch.autocast import register_autocast
from hitorch._dispatch.routing import register_kernels
from hitorch._dispatch.sparse import register_sparse
from hitorch._tensor import host
from hitorch._tensor.tensors import DEVICE_TYPE

_Function = Callable[..., object]


class Patch(NamedTuple):
    """`replaces` maps an attribute of `owner` to a function from its old value to its new one."""

    reason: str
    owner: str = "torch"
    replaces: Mapping[str, Callable[[Any], object]] = {}
    register: Callable[[], object] = lambda: None


class LaterChange(NamedTuple):
    """`made_by` is a function or module of hitorch. It sets the attributes `names` of `owner`."""

    when: str
    reason: str
    made_by: str
    owner: str = "torch"
    names: tuple[str, ...] = ()


def _with(value: object) -> Callable[[object], object]:
    return lambda original: value


def _on_device_use(methods: Mapping[str, _Function]) -> dict[str, Callable[[_Function], object]]:
    """Replace methods for the objects that are on the device. Others keep the original."""

    def replace(ours: _Function, original: _Function) -> _Function:
        @functools.wraps(original)
        def method(self: Any, *args: Any, **kwargs: Any) -> object:
            return (ours if self.device.type == DEVICE_TYPE else original)(self, *args, **kwargs)

        return method

    return {name: functools.partial(replace, ours) for name, ours in methods.items()}


def _accelerator_bindings() -> dict[str, Callable[[object], object]]:
    owner = pkgutil.resolve_name(torch_accelerator.BINDINGS)
    prefix = torch_accelerator.BINDING_PREFIX
    answers = accelerator.ANSWERS.items()
    return {prefix + name: _with(ours) for name, ours in answers if hasattr(owner, prefix + name)}


def _other_than_ours(choose: Callable[[], str | None]) -> Callable[[], str | None]:
    return lambda: None if (kind := choose()) == DEVICE_TYPE else kind


def _register_operators() -> None:
    for package in (_ops, kernels):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    register_kernels()
    register_sparse()
    register_autocast()


def changes(distributed: ModuleType) -> list[Patch]:
    """`distributed` is `_parallel.distributed.hooks`, which is built on this package."""
    table = [
        Patch(
            "The device takes torch's one slot for a custom device, and becomes the accelerator.",
            register=lambda: torch_backend.claim_custom_device(DEVICE_TYPE, torch_module),
        ),
        Patch("Operators and autocast get kernels for the device.", register=_register_operators),
        Patch("XLA does not survive a fork, so a child must know.", register=host.watch_forks),
        Patch(
            "C++ has no allocator, streams or current index for a device written in Python.",
            torch_accelerator.BINDINGS,
            _accelerator_bindings(),
        ),
        Patch(
            "A stream of a device written in Python would wait for nothing.",
            "torch:Stream",
            _on_device_use(streams.STREAM_METHODS),
        ),
        Patch(
            "An event of such a device could neither wait nor time.",
            "torch:Event",
            _on_device_use(streams.EVENT_METHODS),
        ),
        Patch(
            "torch pins memory for the accelerator, but only a GPU has a use for it.",
            register=accelerator.register_pinning,
        ),
        Patch(
            "DataParallel would move a CPU module to the device, and then call CUDA's kernels.",
            torch_accelerator.DATA_PARALLEL_MODULE,
            {torch_accelerator.DEVICE_CHOOSER: _other_than_ours},
        ),
        Patch(
            "The constructor has no hook for a device written in Python.",
            replaces={"Generator": _with(Generator)},
        ),
        Patch(
            "A backward pass on the device needs the calling thread, and a GPU's needs streams.",
            "torch.autograd:Variable",
            {torch_engine.ENGINE: backward.EngineProxy},
        ),
        Patch(
            "These need an allocator or follow the address, and would crash on the device.",
            "torch:UntypedStorage",
            {
                "__new__": _with(staticmethod(storage_methods.construct)),
                **_on_device_use(storage_methods.METHODS),
            },
            register=storage_methods.register_pickling,
        ),
        Patch("Earlier files name modules that have moved since.", register=open_earlier_files),
        Patch(
            "DLPack would be given the placeholder address, so it gets a copy of the array.",
            "torch:Tensor",
            _on_device_use(dlpack.METHODS),
        ),
        Patch(
            "These make the tensor's device the current one in C++, which a Python device misses.",
            "torch:Tensor",
            dict.fromkeys(("new", "new_tensor"), tensor_methods.on_own_device),
        ),
        Patch(
            "The profiler takes a device's time only from C++.",
            torch_profiler.PROFILER,
            profiling.METHODS,
        ),
        Patch(
            "By default, the profiler would leave the device out.",
            torch_profiler.ACTIVITIES_MODULE,
            {"supported_activities": profiling.with_device},
        ),
        Patch(
            "Printing on the device would compile a dozen programs for each new shape.",
            torch_backend.PRINTING_MODULE,
            {torch_backend.VALUE_FORMATTER: tensor_methods.formatting_on_host},
        ),
        Patch(
            "Inductor, which `torch.compile` uses by default, has no code for the device.",
            DEFAULT_COMPILER,
            {"__call__": functools.partial(compiling_for, DEVICE_TYPE)},
        ),
    ]
    if dist.is_available():
        table += [
            Patch(
                "The device has a backend for process groups. Nothing starts until one is made.",
                register=distributed.register_backend,
            ),
            Patch(
                "The functional collectives take a mesh axis of shard_map as their group.",
                "torch.distributed.distributed_c10d",
                {torch_distributed.GROUP_SIZE: distributed.or_axis_size},
                register=distributed.register_functional_collectives,
            ),
        ]
    return table


LATER_CHANGES = (
    LaterChange(
        "Once a device other than the first has been made current.",
        "`Tensor.to` gets kernels that supply the index, which C++ takes to be 0.",
        "_backend.selection:select",
    ),
    LaterChange(
        "Once `hitorch.sharding` has been imported.",
        "An optimizer's state is split like its parameter, when loaded and by a hook on each step.",
        "_backend.optimizers:watch_optimizers",
        "torch.optim:Optimizer",
        ("_process_value_according_to_param_policy",),
    ),
    LaterChange(
        "Once a process group of the jax backend has been made.",
        "DDP would allocate pinned memory to look for unused parameters.",
        "_compat.torch_distributed:keep_usage_maps_on_cpu",
        "torch.distributed:Reducer",
        ("__init__", "_set_static_graph"),
    ),
    LaterChange(
        "During a backward pass on CUDA or another accelerator that torch was built for.",
        "The engine finds streams only for the accelerator, so ATen is shown that one again.",
        "_compat.torch_accelerator:show_built_in_to_aten",
    ),
    LaterChange(
        "While a function is traced.",
        "Libraries ask `torch.compiler.is_compiling` before they branch on a value.",
        "_compat.torch_tracing:answering_is_compiling",
    ),
    LaterChange(
        "While a function is traced.",
        "Torch's modes and optimizer hooks show the trace what the function does.",
        "_trace.modes",
    ),
    LaterChange(
        "While a function is traced.",
        "`warnings.warn`, and `getattr` and its like in the modules that run, tell the trace.",
        "_trace.observer",
    ),
    LaterChange(
        "While the device is profiled.",
        "Deferred operators run before a `record_function` range begins or ends.",
        "_backend.profiling",
    ),
    LaterChange(
        "On request, by `treat_cuda_as_jax()`.",
        "Factories, `torch.cuda`, autocast, loading and process groups read 'cuda' as 'jax'.",
        "_integrations.cuda.install:treat_cuda_as_jax",
    ),
    LaterChange(
        "Once `hitorch.torchax` is used.",
        "torchax's tensor methods, overridden functions, rendezvous and reading of 'cuda'.",
        "torchax",
    ),
)


def install(distributed: ModuleType) -> None:
    for change in changes(distributed):
        change.register()
        owner = pkgutil.resolve_name(change.owner)
        for name, replace in change.replaces.items():
            torch_backend.set_attribute(owner, name, replace(getattr(owner, name)))
