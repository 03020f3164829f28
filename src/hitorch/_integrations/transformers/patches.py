"""The places where Hugging Face's transformers goes by its own list of devices."""

import functools
import inspect
import os
from typing import Any

import numpy as np
import torch

from hitorch._backend import torch_module
from hitorch._compat.jax_history import constant_value
from hitorch._compat.jax_runtime import under_jax_trace
from hitorch._integrations.transformers.beams import search_on_fixed_shapes
from hitorch._integrations.transformers.sampling import sample_on_fixed_shapes
from hitorch._integrations.transformers.trainers import take_compiled_models
from hitorch._tensor.tensors import DEVICE, DEVICE_TYPE, on_device
from hitorch._tensor.tracing import ACTIVE
from hitorch._trace.node import array_of


def generate_on_fixed_shapes(module: Any) -> None:
    sample_on_fixed_shapes(module)
    search_on_fixed_shapes(module)


def share_grouped_heads(module: Any) -> None:
    if (stock := getattr(module, "use_gqa_in_sdpa", None)) is None:
        return

    @functools.wraps(stock)
    def use_gqa_in_sdpa(attention_mask: Any, key: torch.Tensor, *rest: Any) -> bool:
        return key.device.type == DEVICE_TYPE or stock(attention_mask, key, *rest)

    module.use_gqa_in_sdpa = use_gqa_in_sdpa


def see_unpacked_positions(module: Any) -> None:
    """In a trace, a model takes even its own `arange` for sequences that may be packed."""
    if (stock := getattr(module, "find_packed_sequence_indices", None)) is None:
        return

    @functools.wraps(stock)
    def find_packed_sequence_indices(position_ids: torch.Tensor) -> Any:
        if (
            ACTIVE.trace is not None
            and type(position_ids) is torch.Tensor
            and on_device(position_ids)
        ):
            positions = constant_value(array_of(position_ids))
            if positions is not None and (np.diff(positions) == 1).all():
                return None
        return stock(position_ids)

    module.find_packed_sequence_indices = find_packed_sequence_indices


def ask_for_traces(module: Any) -> None:
    """Only for the user's own JAX trace. In the others, `torch.compiler.is_compiling` answers."""

    def is_jax_jitting(x: Any) -> bool:
        if torch.compiler.is_dynamo_compiling() or ACTIVE.trace is not None:
            return False
        return isinstance(x, torch.Tensor) and on_device(x) and under_jax_trace()

    module.is_jax_jitting = is_jax_jitting


def follow_accelerate(module: Any) -> None:
    """Accelerate puts the model on the device, and `Trainer` would put the batches on the CPU."""
    chosen = module.TrainingArguments.device

    def device(arguments: Any) -> torch.device:
        own = chosen.fget(arguments)
        accelerates = getattr(arguments.distributed_state, "device", None) or own
        return accelerates if accelerates.type == DEVICE_TYPE else own

    module.TrainingArguments.device = property(device, doc=chosen.__doc__)
    module.is_torch_bf16_gpu_available = torch_module.is_bf16_supported


def number_own_devices(module: Any) -> None:
    """With no `device`, a pipeline takes the first accelerator, unless its model is placed."""
    initialize = module.Pipeline.__init__
    signature = inspect.signature(initialize)

    @functools.wraps(initialize)
    def on_device(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        model, device = bound.arguments["model"], bound.arguments.get("device")
        if device is None and getattr(model, "hf_device_map", None) is None:
            device = 0 if model.device.type == "cpu" else model.device
        if isinstance(device, int) and device >= 0:
            device = torch.device(DEVICE_TYPE, device)
        bound.arguments["device"] = device
        initialize(*bound.args, **bound.kwargs)

    module.Pipeline.__init__ = on_device


def adapt_trainer(module: Any) -> None:
    _checkpoint_random_state(module)
    take_compiled_models(module)


def _checkpoint_random_state(module: Any) -> None:
    """Without it, a resumed run would draw other dropout masks."""
    trainer = module.Trainer
    save, load = (getattr(trainer, f"_{verb}_rng_state", None) for verb in ("save", "load"))
    if save is None or load is None:
        return

    def path(self: Any, folder: str) -> str:
        return os.path.join(folder, f"rng_state_{DEVICE_TYPE}_{self.args.process_index}.pth")

    @functools.wraps(save)
    def save_too(self: Any, output_dir: str) -> None:
        save(self, output_dir)
        if self.args.device.type == DEVICE_TYPE:
            torch.save(torch_module.get_rng_state(), path(self, output_dir))

    @functools.wraps(load)
    def load_too(self: Any, checkpoint: str | None) -> None:
        load(self, checkpoint)
        if checkpoint is not None and os.path.isfile(path(self, checkpoint)):
            torch_module.set_rng_state(torch.load(path(self, checkpoint), weights_only=True))

    trainer._save_rng_state, trainer._load_rng_state = save_too, load_too


def keep_original_layers(module: Any) -> None:
    """Loading, `train()` and `eval()` look for kernels on the Hub, and refuse an unknown device.

    Given as an object, the device is not checked against the list, and simply has no kernels.
    """
    if (kernelize := getattr(module, "_kernels_kernelize", None)) is None:
        return

    @functools.wraps(kernelize)
    def on_any_device(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        return kernelize(*args, device=DEVICE if device == DEVICE_TYPE else device, **kwargs)

    module._kernels_kernelize = on_any_device
