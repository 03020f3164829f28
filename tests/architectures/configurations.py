"""Shrinking an architecture's default configuration, which no one rule does for all."""

import copy
import functools
import re

import transformers as hf

from architectures.settings import settings_for

VOCABULARY = 97
WIDTH, HEADS = 32, 4

_DEPTHS = r"(\w+_)?(num|n)_(\w+_)?layers?|(num|n)_blocks|(en|de)coder_layers|depth|([lxr]_)?layers"
_HEADS = r"(\w+_)?(num|n)_(\w+_)?heads?(_kv)?|\w*attention_heads|heads"
_WIDTHS = r"(\w+_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model)"
_WIDTHS += r"|n_embd|dim|emb_dim|d_embed|word_embed_proj_dim|projection_(dim|size)|output_dim"
_WIDTHS += r"|upsample_groups|base_channels|lru_width|hidden_size_global"
_INNER = r"(\w+_)?(intermediate_size\w*|intermediate_dim|ffn_dim|ffn_hidden_size|mlp_dim)"
_INNER += r"|d_ff|dff|n_inner|d_inner|feed_forward_size"

# The first pattern that matches a field's name gives its value.
_FEWER = {
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|num_expert_group|topk_group|first_k_dense_replace|num_res_blocks": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"num_queries": 10,
    _DEPTHS: 2,
}
_NARROWER = {
    r"hidden_size_per_layer_input|(kv|q|o)_lora_rank|d_kv|d_head|kv_channels|dim_head": 8,
    r"(\w+_)?head_(dim|size)": 8,
    r"rotary_dim|sliding_window|attention_chunk_size|(mamba_)?chunk_size|num_filters": 4,
    r"(mamba_)?(n_groups|ngroups)": 1,
    r"(mamba_|ssm_)?(d_state|state_size)|mamba_d_head": 8,
    r"mamba_(n|num)_heads": 8,
    _INNER: 48,
    _WIDTHS: WIDTH,
    _HEADS: HEADS,
}
_GROUPED = {r"num_key_value_heads": 2}


def _is_count(value):
    return type(value) is int and value > 0


def _new_value(name, value, rules):
    if re.search(r"token_(id|index)$|(?<!_per)_token$|^(pad|bos|eos)_index$", name):
        return 3 + value % 7 if _is_count(value) and value >= VOCABULARY else value
    is_staged = re.fullmatch("depths|stage_num_blocks|stage_numb_of_layers|num_block_repeats", name)
    if is_staged and isinstance(value, list | tuple) and all(map(_is_count, value)):
        # A stage's second block often differs from its first, as in shifting its windows.
        return type(value)(min(each, 1 if n else 2) for n, each in enumerate(value))
    for pattern, size in rules.items():
        if re.fullmatch(pattern, name):
            return size if _is_count(value) and (value > size or size == HEADS) else value
    return value


def _cut_per_layer_lists(fields, old):
    """Keep as many kinds of layer as fit."""
    depths = {
        old[name]: fields[name]
        for name in fields
        if re.fullmatch(_DEPTHS, name) and _is_count(old[name])
    }
    for name, value in fields.items():
        if isinstance(value, list) and len(value) in depths and len(value) > 4:
            kinds = [each for n, each in enumerate(value) if each not in value[:n]]
            fields[name] = (kinds * len(value))[: depths[len(value)]]


def _shrunk(config, rules, keeps_depth=False):
    old = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    fields = {}
    for name, value in old.items():
        if isinstance(value, hf.PreTrainedConfig):
            fields[name] = _shrunk(value, rules, keeps_depth)
        elif keeps_depth and re.fullmatch(_DEPTHS, name):
            fields[name] = value
        else:
            fields[name] = _new_value(name, copy.deepcopy(value), rules)
    _cut_per_layer_lists(fields, old)
    if isinstance(fields.get("eos_token_id"), list):
        fields["eos_token_id"] = 2
    if rules.keys() >= _NARROWER.keys():
        _fit_to_heads(fields)
    small = copy.copy(config)
    vars(small).update(fields)
    if len(old.get("stage_names", ())) - 1 == old.get("num_hidden_layers") and not keeps_depth:
        _keep_tapped_layers(small)
    return small


def _keep_tapped_layers(backbone):
    """A backbone returns the results of chosen layers, and needs one layer for each."""
    count = len(backbone.out_indices)
    depth = backbone.num_hidden_layers = max(count, backbone.num_hidden_layers)
    backbone.stage_names = backbone.stage_names[: depth + 1]
    backbone.out_indices = list(range(depth - count + 1, depth + 1))


def _fit_to_heads(fields):
    """Sizes that a configuration derives from others when it is made."""
    if _is_count(fields.get("qk_rope_head_dim")):
        fields["qk_head_dim"] = fields["qk_rope_head_dim"] + (fields.get("qk_nope_head_dim") or 0)


def _with_rope_sections(config):
    """Models with several position axes default to sections that fit their real head size."""
    text = config.get_text_config()
    if isinstance(rope := getattr(text, "rope_parameters", None), dict):
        fraction = rope.get("partial_rotary_factor", 1)
        rope.update(
            mrope_section=[2, 1, 1], partial_rotary_factor=1.0 if fraction < 1 else fraction
        )
    return config


def _parts(config):
    yield config
    for each in vars(config).values():
        if isinstance(each, hf.PreTrainedConfig):
            yield from _parts(each)


def _with_settings(config, kind):
    for part in _parts(config):
        for path, value in settings_for(kind if part is config else part.model_type).items():
            *parents, name = path.split(".")
            vars(functools.reduce(getattr, parents, part))[name] = copy.deepcopy(value)
    return config


def candidates(kind):
    """Configurations to try, the smallest first."""
    default, tiny = hf.AutoConfig.for_model(kind), _FEWER | _NARROWER
    for rules in (_GROUPED | tiny, tiny):
        yield (config := _with_settings(_shrunk(default, rules), kind))
        yield _with_rope_sections(copy.deepcopy(config))
    yield _with_settings(_shrunk(default, _FEWER | {_INNER: 48}), kind)
    yield _with_settings(_shrunk(default, tiny, keeps_depth=True), kind)
    yield _shrunk(default, {_DEPTHS: 2})
    yield default
