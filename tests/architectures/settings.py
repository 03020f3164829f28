"""What an architecture's shrunk configuration needs besides the rules that hold for all.

Many defaults are incomplete, or derive one size from another only when they are made.
"""

import re

_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_HYBRID = ["linear_attention", "full_attention"]
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_ROPE_SECTIONS = _ROPE | {"mrope_section": [1, 1, 2]}
_SMALL_IMAGES = {"image_size": 64}
_INTRACLASS_BLOCKS = {
    "reduce_channel": [1, 1, 0],
    "return_channel": [1, 1, 0],
    **{
        f"{kind}_{name}ratio": [kernel, [1, 1], [each // 2 for each in kernel]]
        for name, size in {"long": 7, "mid": 5, "short": 3}.items()
        for kind, kernel in {
            "vertical_long_to_small_conv": [size, 1],
            "horizontal_small_to_long_conv": [1, size],
            "symmetric_conv_long": [size, size],
        }.items()
    },
}

# By a pattern of model types, which also finds the parts of a composite configuration.
_SETTINGS = {
    "align_vision_model|efficientnet": {
        "width_coefficient": 0.1,
        "depth_coefficient": 1.0,
        "hidden_dim": 128,
    },
    "autoformer|informer|time_series_transformer": {
        "prediction_length": 4,
        "context_length": 16,
        "num_time_features": 1,
        "feature_size": 10,
        "moving_average": 5,
    },
    "bamba": {"attn_layer_indices": [1]},
    "blip-2|instructblip": {"image_token_index": 11, "num_query_tokens": 1},
    "blt": {"encoder_hash_byte_group_vocab": 101, "use_cache": False}
    | {"global_config.encoder_cross_output_size": 64},
    "bridgetower": {"hidden_size": 64, "text_config.hidden_size": 64},
    "bridgetower_vision_model": {"hidden_size": 64, **_SMALL_IMAGES},
    "bros": {"dim_bbox_projection": 8},
    "chameleon": {"vocabulary_map": {"<image>": 4}},
    "clap_audio_model": {"patch_embeds_hidden_size": 8, "hidden_size": 64}
    | {"num_attention_heads": (1, 2, 2, 4)},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE_SECTIONS}},
    "dac": {"downsampling_ratios": [8, 10], "upsampling_ratios": [10, 8], "n_codebooks": 2},
    "dbrx": {"attn_config.rope_theta": 10000.0, "attn_config.clip_qkv": 8.0},
    "deepseek_ocr2": {"text_config.mlp_layer_types": ["dense", "sparse"]}
    | {"text_config.num_experts_per_tok": 2},
    "deepseek_v2|dots1": _EXPERTS,
    "depth_pro": {"patch_size": 56, "intermediate_hook_ids": (1, 0), "merge_padding_value": 1}
    | {f"{each}_model_config.image_size": 56 for each in ("image", "patch", "fov")}
    | {"scaled_images_feature_dims": (16, 16, 8), "intermediate_feature_dims": (8, 8)},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48},
    "donut-swin|swin|swinv2|maskformer-swin": {"num_heads": (1, 2, 2, 4), "hidden_size": 256}
    | {"window_size": 2},
    "dory": {"num_hidden_layers": 3, "layer_types": ["sliding_attention", *["full_attention"] * 2]}
    | {f"n_{each}_layers": 1 for each in ("input", "recurrent", "output")},
    "dots3_note": {"vision_config.adapter_in_dim": 32, "vision_config.adapter_out_dim": 32},
    "edgetam_vision_model": {"backbone_channel_list": [1024, 512, 256, 64]},
    "emu3": {"vocabulary_map": {"<image>": 4, "<|extra_200|>": 5}},
    "ernie4_5_vl_moe_text": {"rope_parameters": _ROPE_SECTIONS, "moe_intermediate_size": [48, 16]},
    "esm": {"vocab_size": 97, "pad_token_id": 1, "mask_token_id": 4}
    | {"position_embedding_type": "rotary"},
    "falcon_h1": {"mamba_d_ssm": 64},
    "fast_vlm": {"vision_config.architecture": "fastvit_t8"},
    "florence_vision": {"embed_dim": (16, 32, 32, 32), "num_heads": (2,) * 4}
    | {"num_groups": (2,) * 4, "window_size": 4},
    "gemma4_audio": {"subsampling_conv_channels": [32, 8]},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/1"},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "hunyuan_v1_dense|hunyuan_v1_moe|ministral": {"head_dim": 8},
    "hunyuan_vl_text": {"head_dim": 8, "rope_parameters": _ROPE | {"mrope_section": [1] * 4}},
    "instructblipvideo": {"video_token_index": 11, "num_query_tokens": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_layers": [1], "mlp_only_layers": [0]},
    "kosmos-2": {"latent_query_num": 1},
    "kyutai_speech_to_text": {"num_codebooks": 3},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lightglue": {"descriptor_dim": 32, "intermediate_size": 64},
    "lw_detr": {"projector_scale_factors": [1.0], "projector_in_channels": [32]}
    | {"projector_out_channels": 32, "num_feature_levels": 1},
    "lw_detr_vit": _SMALL_IMAGES,
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash|step3p5": {"sliding_window": 4},
    "minicpm_ocr_vision|minicpmv4_7_vision": {"insert_layer_id": 0},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "muse_spark_audio": {"hidden_sizes": (8, 16, 16, 32)},
    "nemotron": {"num_key_value_heads": 2},
    "neucodec|xcodec2": {"quantization_dim": 64, "downsampling_ratios": (16, 20)},
    "oneformer": {"conv_dim": 32},
    "pe_video_encoder": {"vision_config.architecture": "test_vit"},
    "perceiver": {"num_latents": 8, "d_latents": 32, "num_self_attends_per_block": 2},
    "perception_lm": {"vision_config.architecture": "test_vit"}
    | {"vision_config.model_args": {"embed_dim": 32}},
    "pixtral": _SMALL_IMAGES,
    "pp_doclayout_v2": {"decoder_in_channels": [32] * 3, "class_thresholds": [0.5] * 2}
    | {"class_order": [0, 1]},
    "pp_ocrv5_server_det|pp_ocrv6_medium_det": {
        "intraclass_block_config": _INTRACLASS_BLOCKS,
        "scale_factor_list": [1, 2, 4, 8],
        "kernel_list": [3, 2, 2],
        "neck_out_channels": 32,
    },
    "pp_ocrv6_(small|medium)_det": {
        "backbone_config._out_features": ["stage1", "stage2", "stage3", "stage4"],
        "backbone_config._out_indices": [1, 2, 3, 4],
        "backbone_config.block_configs": [[[3, 96, 96, 1 + bool(n), True]] for n in range(4)],
        "backbone_config.stage_out_channels": [96] * 4,
        "layer_list_out_channels": [96] * 4,
    },
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 8}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "rf_detr_dinov2": {"image_size": 56, "num_windows": 2},
    "sam2_hiera_det_model": {"hidden_size": 8, "embed_dim_per_stage": [8, 16, 32, 64]}
    | {"blocks_per_stage": [1, 1, 2, 1], "global_attention_blocks": [3]},
    "sam2_vision_model": {"backbone_channel_list": [64, 32, 16, 8]},
    "seggpt": {"image_size": (64, 32), "merge_index": 0, "intermediate_hidden_state_indices": (1,)},
    "sew|sew-d": {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 8)},
    "shieldgemma2": {"yes_token_index": 5, "no_token_index": 6},
    "t5gemma2_encoder": {"text_config.dropout_rate": 0.0, "dropout_rate": 0.0},
    "tvp": {"max_img_size": 64, "visual_prompt_size": 8, "num_frames": 2},
    "uvdoc": {
        "backbone_config._out_features": [f"stage{n}" for n in range(1, 7)],
        "backbone_config._out_indices": list(range(1, 7)),
    },
    "vitmatte": {"backbone_config.num_channels": 4, "convstream_hidden_sizes": [8, 8, 8]}
    | {"fusion_hidden_sizes": [8, 8, 8, 8]},
    "vitpose_backbone": {"part_features": 8},
    "vits": {"vocab_size": 97, "noise_scale": 0.0, "noise_scale_duration": 0.0}
    | {"upsample_initial_channel": 32, "flow_size": 8, "prior_encoder_num_flows": 1}
    | {"resblock_kernel_sizes": (3,), "resblock_dilation_sizes": ((1, 3),)},
    "wavtokenizer(_encoder)?": {"codebook_dim": 32},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", *["hybrid"] * 2]}
    | {"attention_hidden_size": 64},
    "zamba2": {"mamba_headdim": 16, "attention_hidden_size": 64, "hybrid_layer_ids": [1]},
    "zoedepth": {"bottleneck_features": 32},
}


def settings_for(kind):
    """Values by the dotted paths of their fields."""
    found = (each for pattern, each in _SETTINGS.items() if re.fullmatch(pattern, kind))
    return {path: value for each in found for path, value in each.items()}
