"""Shrinks the default config of any model type of transformers, by the names of its fields."""

import re

from tests.client.bridge.architectures.settings import SETTINGS

WIDTH, HEADS, HEAD, VOCABULARY, SIDE, PATCH, MELS = 64, 4, 16, 128, 16, 4, 16
ORDINARY_TOKENS = range(4, 64)  # Special tokens are moved above these.

# The first pattern that matches a field's whole name gives its size, unless it is smaller already.
_SIZES = {
    r".*(drop|jitter|noise|mask_time_prob).*": 0,
    r".*vocab(_size.*)?|codebook_size|num_embeddings": VOCABULARY,
    r"qk_(nope|rope)_head_dim|rotary_dim": HEAD // 2,
    r".*(head_dim|head_size|headdim|d_head|dim_head)|d_kv|kv_channels": HEAD,
    r".*(heads?|num_query_groups|attention_num_groups)": HEADS,
    r".*(per_tok|per_token|top_?k|moe_k)": 2,
    r".*(experts|expert_num)": 4,
    r"n_groups?|topk_group|num_expert_group|(mamba_)?expand": 1,
    r"(.*_)?(layers?|depth|blocks|layers_per_stack)": 2,
    r"first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r"(image|crop)_size|resolution": SIDE,
    r"patch_size": PATCH,
    r"(attn|expert)_layer_period": 2,
    r"(attn|expert)_layer_offset|num_res_blocks": 1,
    r"(num|n)_mel_bins|feature_size": MELS,
    r"num_position_embeddings|num_patches": (SIDE // PATCH) ** 2,
    r"max_.*position.*|n_positions|n_ctx|max_seq_len|context_length|seq_len": 256,
    r"sliding_window(_size)?|.*attention_window.*|.*chunk_size|local_radius": 4,
    r".*(rank|d_state|state_size)": 16,
    r"num_query_tokens|.*_latents|latent_query_num|prompt_length|mm_tokens_per_image": 4,
    r".*(hidden|intermediate|embed|ffn|mlp|proj|channels|_dim|dim_|width|input_size).*": WIDTH,
    r"d_model|d_ff|dff|d_inner|n_embd|feed_forward_size": WIDTH,
}
_TOKEN = re.compile(r".*(token_id|token_index|(start|end|patch|res|newline|loc|mask)_id)")
_LAYER_LISTS = re.compile(r".*(layers|layer_ids|indexes|indices|idxs)")
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth")

# For fields whose default is None, though the model needs a number.
_UNSET = {
    "head_dim": HEAD,
    "num_key_value_heads": HEADS,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "image_token_id": VOCABULARY - 1,
    "image_token_index": VOCABULARY - 1,
    "video_token_index": VOCABULARY - 2,
}


def tiny_config(kind):
    return kind(**_shrunk(_defaults(kind), {}))


def _defaults(kind):
    fields = kind().to_dict()
    if fields.get("vision_config", {}) is None:
        fields["vision_config"] = _defaults(kind.sub_configs["vision_config"])
    return fields


def _shrunk(fields, tokens):
    """`tokens` has the new number of each special token so far."""
    kept = _one_layer_of_each_kind(fields)
    depth = next((fields[name] for name in _DEPTHS if name in fields), None)
    small = {}
    for name, value in fields.items():
        if name == "per_layer_config":
            layers = [i for i in value if int(i) in kept]
            value = {kept.index(int(i)): _shrunk(value[i], tokens) for i in layers}
        elif isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            value = _shrunk(value, tokens)
        elif value is None:
            value = _UNSET.get(name)
        elif _TOKEN.fullmatch(name) and type(value) is int and value >= ORDINARY_TOKENS.start:
            value = tokens.setdefault(value, ORDINARY_TOKENS.stop + len(tokens))
        elif name in _DEPTHS:
            value = value and len(kept)
        elif isinstance(value, list | tuple) and _is_layer_list(name, value):
            value = [kept.index(layer) for layer in value if layer in kept] or [len(kept) - 1]
        elif isinstance(value, list | tuple) and len(value) == depth:
            value = [_size(name.removesuffix("_per_layer"), value[layer]) for layer in kept]
        else:
            value = _size(name, value)
        small[name] = value
    for groups in ("num_key_value_heads", "swa_num_key_value_heads"):
        if (fields.get(groups) or 0) in range(2, fields.get("num_attention_heads") or 0):
            small[groups] = HEADS // 2
    if "qk_rope_head_dim" in fields and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    _fit_rotary_sections(small)
    _change(small, SETTINGS.get(fields.get("model_type"), {}))
    return small


def _size(name, value):
    if isinstance(value, list | tuple) and name.endswith("_size"):
        return type(value)(_size(name, x) for x in value)
    size = next((size for names, size in _SIZES.items() if re.fullmatch(names, name)), None)
    if size is None or (type(value) is not int and (size or type(value) is not float)):
        return value
    return min(value, type(value)(size))


def _is_layer_list(name, values):
    is_numbers = values and all(type(x) is int for x in values)
    return is_numbers and _LAYER_LISTS.fullmatch(name) and len(set(values)) == len(values)


def _one_layer_of_each_kind(fields):
    """The numbers of the layers to keep. A tower without a vocabulary needs only one."""
    depth = next((fields[name] for name in _DEPTHS if name in fields), None)
    if type(depth) is not int:
        return [0, 1]
    kept = {0}
    for name, values in fields.items():
        if isinstance(values, list | tuple) and _is_layer_list(name, values):
            kept |= {values[0]} & set(range(depth))
        elif isinstance(values, list | tuple) and len(values) == depth and "type" in name:
            kept |= {values.index(x) for x in values if x not in [values[i] for i in kept]}
    if len(kept) == 1 and "vocab_size" in fields:
        kept.add(1)
    return sorted(kept & set(range(depth)))


def _fit_rotary_sections(fields):
    """Models that place tokens in time, height and width share a head's angles among the three."""
    rope = fields.get("rope_parameters")
    if isinstance(rope, dict) and "rope_type" in rope and "vocab_size" in fields:
        angles = (
            int((fields.get("head_dim") or HEAD) * (rope.get("partial_rotary_factor") or 1)) // 2
        )
        rope["mrope_section"] = [angles // 3, angles // 3, angles - 2 * (angles // 3)]


def _change(fields, changes):
    for name, value in changes.items():
        if name.endswith("config") and isinstance(fields.get(name), dict):
            _change(fields[name], value)
        else:
            fields[name] = value
