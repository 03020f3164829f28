"""Inputs for a model, guessed from the names of its arguments and from its configuration."""

import inspect
import re

import torch

from architectures.special_inputs import IDS, MASK, SPECIAL


def _setting(config, names, default):
    """The first of `names` in the configuration or in one of its parts."""
    parts = [getattr(config, each, None) for each in config.sub_configs]
    for part in (getattr(config, "vision_config", None), config, *parts):
        for name in names.split():
            if value := getattr(part, name, None):
                return value
    return default


def _images(config):
    size = _setting(config, "image_size", 64)
    size = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    channels, frames = _setting(config, "num_channels", 3), _setting(config, "num_frames", 2)
    for shape in dict.fromkeys([(64, 64), size]):
        yield torch.randn(1, channels, *shape)
        yield torch.randn(1, frames, channels, *shape)


def _sounds(config):
    bins = _setting(config, "num_mel_bins input_feat_per_channel feature_size", 80)
    length = 2 * _setting(config, "max_source_positions", 32)
    yield torch.randn(1, 64, _setting(config, "feature_projection_input_dim", bins))
    yield torch.randn(1, bins, length)
    yield torch.randn(1, 64, 4 * bins)


def _waves(config):
    yield torch.randn(1, 4000)
    yield torch.randn(1, _setting(config, "audio_channels", 1), 4000)
    yield torch.randn(1, _setting(config, "max_length", 64), _setting(config, "num_mel_bins", 80))


def _series(config):
    length = _setting(config, "context_length", 32)
    yield torch.randn(2, length, _setting(config, "num_input_channels", 1))
    yield torch.randn(2, length)


_SIGNALS = {
    "pixel_values": _images,
    "pixel_values_videos": _images,
    "input_features": _sounds,
    "input_values": _waves,
    "past_values": _series,
}


def _patches(config, names):
    """An image of 4 by 8 patches, as the encoders of images of any size take it."""
    grid = next(name for name in names if name.endswith("grid_thw"))
    size, frames = _setting(config, "patch_size", 14), _setting(config, "temporal_patch_size", 1)
    frames = _setting(config, "patch_temporal", frames)
    merging = {"merge_sizes": torch.tensor([2])} if "merge_sizes" in names else {}
    for shape in (3 * frames * size**2,), (3 * size**2,), (3, size, size):
        patches = torch.randn(32, *shape)
        yield {next(iter(names)): patches, grid: torch.tensor([[1, 4, 8]]), **merging}


def _special(kind):
    for pattern, make in SPECIAL.items():
        if re.fullmatch(pattern, kind):
            yield make()


def candidates(model, kind):
    """Keyword arguments to try, the fullest first."""
    yield from _special(kind)
    names = inspect.signature(model.forward).parameters
    if "input_ids" not in names and any(name.endswith("grid_thw") for name in names):
        yield from _patches(model.config, names)
    text = {"input_ids": IDS, "attention_mask": MASK, "decoder_input_ids": IDS[:, :4].clone()}
    text = {name: value for name, value in text.items() if name in names}
    if "input_ids" not in text:
        text.pop("attention_mask", None)
    one_row = {name: value[:1] for name, value in text.items()}
    for name, signals in _SIGNALS.items():
        for signal in signals(model.config) if name in names else ():
            yield {name: signal, **one_row}
    if "input_ids" in text:
        yield text
        yield {"input_ids": IDS}
