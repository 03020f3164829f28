"""Checkpoints in the format that torchax uses, which is Flax's."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from hitorch.torchax._arrays import copy_to_jax

__all__ = ["load_checkpoint", "save_checkpoint"]


def _flax_checkpoints() -> Any:
    try:
        from flax.training import checkpoints
    except ImportError as error:
        raise ImportError(
            "torchax's checkpoints are Flax's, which is not installed. Install hitorch with its "
            "`flax` extra, or use hitorch.checkpoint."
        ) from error
    return checkpoints


def save_checkpoint(state: dict[str, Any], path: str | os.PathLike[str], step: int) -> None:
    """Write `path/checkpoint_<step>`, which takes the place of every other step in `path`."""
    folder = os.fspath(path) if "://" in os.fspath(path) else os.path.abspath(path)
    _flax_checkpoints().save_checkpoint(folder, copy_to_jax(state), step=step, overwrite=True)


def load_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """JAX arrays from a folder of checkpoints, from one of them, or from a file of `torch.save`.

    As in Flax, a list or a tuple comes back as a dict with the keys "0", "1" and so on. No code
    from the file is run.
    """
    path = os.path.abspath(path)
    if os.path.isfile(path):
        return copy_to_jax(torch.load(path, map_location="cpu", weights_only=True))
    if not os.path.isdir(path):
        raise FileNotFoundError(f"There is no checkpoint at {path}: it does not exist.")
    checkpoints = _flax_checkpoints()
    latest = checkpoints.latest_checkpoint(path) or path
    if os.path.isfile(latest):  # Flax's older format, which is MessagePack
        return checkpoints.restore_checkpoint(latest, None)
    if not os.path.exists(os.path.join(latest, "_METADATA")):
        raise FileNotFoundError(
            f"There is no checkpoint at {path}. Pass the folder that save_checkpoint was given."
        )
    from flax import serialization

    return serialization.to_state_dict(_restore(latest))


def _restore(path: str) -> dict[str, Any]:
    """Arrays get the sharding that they were saved with, if those devices exist here."""
    import orbax.checkpoint as orbax

    checkpointer = orbax.PyTreeCheckpointer()
    described = checkpointer.metadata(path).item_metadata.tree

    def sharding_of(leaf: Any) -> Any:
        try:
            return leaf.sharding.to_jax_sharding()
        except ValueError:
            return None

    def was_jax_array(leaf: Any) -> bool:
        return getattr(leaf, "sharding", None) is not None

    def arguments_for(leaf: Any) -> Any:
        if not was_jax_array(leaf):
            return orbax.RestoreArgs()
        sharding = sharding_of(leaf)
        if sharding is None or len(sharding.device_set) == 1:
            return orbax.RestoreArgs(restore_type=np.ndarray)
        return orbax.ArrayRestoreArgs(sharding=sharding)

    state = checkpointer.restore(path, restore_args=jax.tree.map(arguments_for, described))
    return jax.tree.map(
        lambda leaf, value: jnp.asarray(value) if was_jax_array(leaf) else value, described, state
    )
