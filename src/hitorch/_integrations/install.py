"""The table of the changes that importing hitorch makes to other libraries.

Each is made once its module has been imported, since importing them all here would take seconds.
The changes for CUDA scripts are made only on request, by `cuda/install.py`. Those to torch are
in `_backend/changes.py`. A process group also turns two of JAX's options off, in
`_parallel/distributed/startup.py`.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from hitorch._compat.jax_clients import CLIENT_MODULE, spare_cpu_threads
from hitorch._compat.jax_compiler import COMPILER_MODULE
from hitorch._compat.torch_flex import FLEX_MODULE
from hitorch._compat.torch_tracing import SKIPPING_MODULE, skip_jax
from hitorch._integrations import (
    accelerate,
    flex_attention,
    gpu_memory,
    lightning,
    safetensors,
    torchvision,
)
from hitorch._integrations.transformers import loading
from hitorch._integrations.transformers import patches as transformers
from hitorch._runtime.compiler import serve_own_compilations


class LibraryChange(NamedTuple):
    reason: str
    apply: Callable[[ModuleType], None]


def _adjust_clients(module: ModuleType) -> None:
    gpu_memory.allocate_on_demand(module)
    spare_cpu_threads(module)


CHANGES = {
    "accelerate.accelerator": LibraryChange(
        "DDP would be given the device LOCAL_RANK, but each process counts its own from 0.",
        accelerate.omit_device_ids,
    ),
    "accelerate.state": LibraryChange(
        "Under torchrun, each process would be rank 0 of a job of its own.",
        accelerate.join_processes,
    ),
    COMPILER_MODULE: LibraryChange(
        "JAX's cache on disk is for a whole process or none of it, and never repairs an entry.",
        serve_own_compilations,
    ),
    CLIENT_MODULE: LibraryChange(
        "A model that needs over 75% of a GPU would not fit, and simulated devices could deadlock.",
        _adjust_clients,
    ),
    FLEX_MODULE: LibraryChange(
        "`flex_attention` refuses a device that it does not list, and has no kernel for it.",
        flex_attention.register_kernel,
    ),
    **{
        f"{package}.{connector}": LibraryChange(
            "Lightning would train on the CPU, and turn autocast on for CUDA.",
            lightning.add_accelerator,
        )
        for package, connector in lightning.PACKAGES.items()
    },
    **{
        f"{package}.strategies.ddp": LibraryChange(
            "Given a device, the process group would start JAX too early, and DDP would call CUDA.",
            lightning.omit_device_ids,
        )
        for package in lightning.PACKAGES
    },
    "safetensors": LibraryChange(
        "`safe_open` checks device names against a list in Rust.",
        safetensors.open_onto_device,
    ),
    SKIPPING_MODULE: LibraryChange(
        "`torch.compile` would compile JAX's own frames, and misjudge the types of its tracers.",
        skip_jax,
    ),
    "torchvision": LibraryChange(
        "`nms` and `roi_align` have no kernels for the device.",
        torchvision.register_kernels,
    ),
    "transformers.generation.utils": LibraryChange(
        "The shapes in the loop of `generate` grow with each token, so it could not be compiled.",
        transformers.generate_on_fixed_shapes,
    ),
    "transformers.integrations.hub_kernels": LibraryChange(
        "Models look for kernels on the Hub, and refuse a device that it does not list.",
        transformers.keep_original_layers,
    ),
    "transformers.integrations.sdpa_attention": LibraryChange(
        "With a mask, keys and values would be copied for each query head that shares them.",
        transformers.share_grouped_heads,
    ),
    "transformers.masking_utils": LibraryChange(
        "A compiled model would pass attention a mask of the length squared, and not `is_causal`.",
        transformers.see_unpacked_positions,
    ),
    "transformers.modeling_utils": LibraryChange(
        "A model that is loaded onto the device would be in memory twice, once as a mapped file.",
        loading.read_without_mapping,
    ),
    "transformers.quantizers.auto": LibraryChange(
        "`from_pretrained` gets the quantization method 'hitorch'.",
        loading.register_quantizer,
    ),
    "transformers.pipelines.base": LibraryChange(
        "A device's number, which is 0 by default, would mean the CPU.",
        transformers.number_own_devices,
    ),
    "transformers.trainer": LibraryChange(
        "A checkpoint would lack the device's random state, and a compiled model its class.",
        transformers.adapt_trainer,
    ),
    "transformers.training_args": LibraryChange(
        "`Trainer` would put the batches on the CPU, and refuse bf16.",
        transformers.follow_accelerate,
    ),
    "transformers.utils.import_utils": LibraryChange(
        "To look for a trace, a model calls `tensor.jax()`, which moves or computes the tensor.",
        transformers.ask_for_traces,
    ),
}


class _AfterImport:
    """An import finder that makes a module's change as soon as the module has run."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in CHANGES or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    CHANGES[name].apply(module)

            loader.exec_module = exec_module
        return spec


def install() -> None:
    for name, change in CHANGES.items():
        if module := sys.modules.get(name):
            change.apply(module)
    sys.meta_path.insert(0, _AfterImport())
