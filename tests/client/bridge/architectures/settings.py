"""What the names of a config's fields do not tell about a tiny one, by the config's type.

These are set after the config is shrunk. Many default configs lack a field that their model needs.
"""

_ONE_TILE = {"image_grid_pinpoints": [[16, 16]]}
_VISION_START = {"vision_start_token_id": 126}
_COMPASS_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
_SAM = {"window_size": 4, "downsample_channels": [64, 64]}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 4, "compress_ratio": 2}

SETTINGS = {
    "apertus1p5": {
        "image_token_offset": 128,
        "audio_token_offset": 256,
        "text_config": {"vocab_size": 384},
    },
    "aria": {
        "projector_patch_to_query_dict": {16: 4},
        "max_value_projector_patch_to_query_dict": 4,
    },
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False, "encoder_hash_byte_group_size": [3]},
    "chameleon": {
        "vocabulary_map": {"<image>": 127}
        | {f"IMGIMG{chr(65 + i // 10)}{chr(65 + i % 10)}Z": 64 + i for i in range(32)},
        "vq_config": {"num_embeddings": 32, "channel_multiplier": [1, 1, 1]},
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": _COMPASS_ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_sam_vision_model": _SAM,
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", *["full_attention", "mlp"] * 2],
    },
    "emu3": {
        "vocabulary_map": {"<image>": 127, "<|extra_200|>": 126}
        | {f"<|visual token {i:06}|>": 64 + i for i in range(32)},
        "vq_config": {
            "codebook_size": 32,
            "channel_multiplier": [1, 1, 1],
            "attn_resolutions": [2],
        },
    },
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_d_head": 16},
    "florence_vision": {
        "depths": [1],
        "patch_size": [7],
        "patch_stride": [4],
        "patch_padding": [3],
        "patch_prenorm": [False],
        "embed_dim": [64],
        "num_heads": [4],
        "num_groups": [4],
        "window_size": 2,
    },
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "intermediate_size": 64,
        "activation_sparsity_pattern": [0.95, 0.0] * 2,
    },
    "gemma4_unified_vision": {"pooling_kernel_size": 1},
    "glm5_next_text": {"index_kpool": 2},
    "granite4_vision": _ONE_TILE
    | {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "2/4",
        "spatial_target_layers": [1] * 4,
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"H_cycles": 2, "L_cycles": 1, "num_layers_per_stack": 1, "num_hidden_layers": 4},
    "hunyuan_vl_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2] * 4}
    },
    "kolibri1_1": {
        "kv_source_layers": [0, 1],
        "index_num_heads": 2,
        "index_compression": 2,
        "index_pool_size": 8,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 256},
    "llava_next": _ONE_TILE,
    "llava_next_video": _ONE_TILE,
    "llava_onevision": _ONE_TILE,
    "mllama_vision_model": {"vision_output_dim": 128},
    "molmo2_adapter": {"vision_feature_layer": [0]},
    "molmo3_adapter": {"vision_feature_layer": [0]},
    "muse_glimmer": {"out_hidden_size": 256},
    "muse_spark": {"out_hidden_size": 256},
    "qwen2_5_omni_thinker": _VISION_START,
    "qwen3_omni_moe_thinker": _VISION_START,
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [2, 4], "hash_seed": 0},
    "step3p5": {"sliding_window": 4},
    "unlimited_ocr_sam_vision_model": _SAM,
    "vibevoice_asr": {"acoustic_tokenizer_chunk_size": 3200},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "xlstm": {"qk_dim_factor": 1.0, "mode": "train", "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
}
