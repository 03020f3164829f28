"""The arguments of those architectures whose inputs cannot be guessed."""

import torch
from torch import randint, randn, tensor

IDS = tensor([[11, 19, 27, 31, 43, 29, 13, 17], [17, 49, 43, 15, 21, 33, 12, 12]])
MASK = tensor([[1] * 8, [1] * 6 + [0] * 2])


def _text(**others):
    return {"input_ids": IDS, "attention_mask": MASK, **others}


def _captioned(*shape, **others):
    return {"input_ids": IDS[:1], "pixel_values": randn(1, *shape), **others}


def _sound(*shape, frames):
    return {"input_features": randn(1, *shape), "input_features_mask": _ones(1, frames)}


def _ones(*shape):
    return torch.ones(shape, dtype=torch.int64)


def _boxes(count):
    return torch.rand(2, 8, count).sort().values


def _series():
    return {
        "past_values": randn(2, 23),
        "past_time_features": randn(2, 23, 1),
        "past_observed_mask": torch.ones(2, 23),
        "future_values": randn(2, 4),
        "future_time_features": randn(2, 4, 1),
    }


def _flexible_image():
    return {
        "pixel_values": randn(2, 12, 768),
        "pixel_attention_mask": tensor([[1] * 12, [1] * 9 + [0] * 3]),
        "spatial_shapes": tensor([[3, 4], [3, 3]]),
    }


# By a pattern of model types.
SPECIAL = {
    # Without padding, its own code is causal when it is compiled, and not causal otherwise.
    "aimv2": lambda: _text(pixel_values=randn(2, 3, 224, 224)),
    "audioflamingo3_encoder": lambda: _sound(128, 3000, frames=3000),
    "autoformer|informer|time_series_transformer": _series,
    "blip-2": lambda: _captioned(3, 224, 224),
    "blip_2_qformer": lambda: {
        "query_embeds": randn(2, 4, 32),
        "encoder_hidden_states": randn(2, 8, 32),
    },
    "bros": lambda: _text(bbox=_boxes(8)),
    "clap": lambda: _text(input_features=randn(2, 1, 64, 64)),
    "decision_transformer": lambda: {
        "states": randn(2, 4, 17),
        "actions": randn(2, 4, 4),
        "returns_to_go": randn(2, 4, 1),
        "timesteps": IDS[:, :4].clone(),
    },
    "depth_pro": lambda: {"pixel_values": randn(1, 3, 224, 224)},
    "dia": lambda: _text(decoder_input_ids=randint(90, (2, 4, 9))),
    "fun_asr_nano_encoder": lambda: _sound(16, 560, frames=16),
    "gemma3n_audio": lambda: {
        "audio_mel": randn(1, 64, 128),
        "audio_mel_mask": torch.arange(64)[None] > 60,
    },
    "gemma4_audio": lambda: {"input_features": randn(1, 64, 32), "attention_mask": _ones(1, 64)},
    "gemma4_vision": lambda: {
        "pixel_values": torch.rand(1, 36, 768),
        "pixel_position_ids": torch.cartesian_prod(torch.arange(6), torch.arange(6))[None],
    },
    "idefics": lambda: _captioned(1, 3, 224, 224, image_attention_mask=_ones(1, 8, 1)),
    "instructblip": lambda: _captioned(3, 224, 224, qformer_input_ids=IDS[:1]),
    "instructblipvideo": lambda: _captioned(1, 3, 224, 224, qformer_input_ids=IDS[:1]),
    "jev": lambda: {
        "input_ids": IDS[:1],
        "marks": tensor([[3, 7]]),
        "num_options": tensor([[2, 3]]),
        "question_type_ids": tensor([[0, 1]]),
    },
    "kosmos-2": lambda: _captioned(3, 224, 224, image_embeds_position_mask=IDS[:1] == 11),
    "kyutai_speech_to_text": lambda: {"input_ids": randint(90, (2, 8, 4))},
    "liquid_codec(_encoder)?": lambda: {"input_features": randn(1, 1923, 24)},
    "liquid_codec_decoder": lambda: {"latents": randn(1, 48, 8)},
    "lxmert": lambda: _text(visual_feats=randn(2, 8, 2048), visual_pos=_boxes(4)),
    "mimi_decoder|pocket_tts_audio_tokenizer_decoder": lambda: {"latents": randn(1, 32, 4)},
    "minicpm_ocr_vision|minicpmv4_7_vision": lambda: {
        "pixel_values": randn(1, 3, 16, 256),
        "target_sizes": tensor([[4, 4]]),
    },
    "muse_glimmer_assistant": lambda: {
        "noise_embeds": randn(1, 16, 32),
        "context_hidden_states": randn(1, 8, 64),
        "attention_mask": _ones(1, 24),
    },
    "muse_spark_audio": lambda: {"input_values": randn(1, 3840)},
    "nemotron3_5_transcribe_word_timestamp": lambda: {"inputs_embeds": randn(2, 8, 32)},
    "neucodec|xcodec2": lambda: {
        "input_values": randn(1, 1, 3200),
        "input_features": randn(1, 10, 160),
    },
    "oneformer": lambda: {"pixel_values": randn(1, 3, 64, 64), "task_inputs": torch.rand(1, 77)},
    "perceiver": lambda: {"inputs": randn(2, 8, 32), "attention_mask": MASK},
    "pi0": lambda: {
        "action_embeds": randn(1, 4, 32),
        "input_ids": torch.cat([3 * _ones(1, 256), IDS[:1]], 1),
        "pixel_values": randn(1, 1, 3, 224, 224),
        "pixel_attention_mask": _ones(1, 1).bool(),
    },
    "pix2struct": lambda: {
        "flattened_patches": torch.cat([IDS[..., None], MASK[..., None], randn(2, 8, 32)], -1),
        "decoder_input_ids": IDS,
    },
    "pp_ocrv5_mobile_rec": lambda: {"pixel_values": randn(1, 3, 96, 320)},
    "qwen3_asr_encoder": lambda: _sound(128, 100, frames=100),
    "rf_detr(_dinov2)?": lambda: {"pixel_values": randn(1, 3, 56, 56)},
    "rwkv": lambda: _text(use_cache=False),
    "seggpt": lambda: (
        {
            name: randn(1, 3, 32, 32)
            for name in ("pixel_values", "prompt_pixel_values", "prompt_masks")
        }
        | {"labels": randn(1, 3, 32, 32)}
    ),
    "siglip2": lambda: _text(**_flexible_image()),
    "siglip2_vision_model": _flexible_image,
    "speecht5": lambda: {"input_values": randn(2, 8, 32), "decoder_input_values": randn(2, 4, 32)},
    "timesfm": lambda: {
        "past_values": randn(2, 64),
        "past_values_padding": torch.zeros(2, 64),
        "freq": tensor([[0], [1]]),
    },
    "udop": lambda: _text(
        bbox=_boxes(4), pixel_values=randn(2, 3, 224, 224), decoder_input_ids=IDS
    ),
    "vibevoice_acoustic_tokenizer": lambda: {"input_values": randn(1, 1, 6400), "sample": False},
    "vibevoice_acoustic_tokenizer_decoder": lambda: {"hidden_states": randn(1, 32, 2)},
    "vibevoice_acoustic_tokenizer_encoder": lambda: {"hidden_states": randn(1, 1, 6400)},
    "vitmatte": lambda: {"pixel_values": randn(1, 4, 64, 64)},
    "vitpose(_backbone)?": lambda: {
        "pixel_values": randn(1, 3, 256, 192),
        "dataset_index": tensor([1]),
    },
}
