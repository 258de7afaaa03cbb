"""What a family's tiny config needs beyond the common sizes, to run and to have each kind of layer.

A dict under the name of a part, such as `text_config`, goes to that part.
"""

HYBRID = ["linear_attention", "full_attention"] * 2
SLIDING = ["sliding_attention", "full_attention"] * 2
DENSE_FIRST = ["dense", "sparse", "sparse", "sparse"]
# These collect no router logits, and fail in plain PyTorch if asked for them.
NO_ROUTER_LOSS = {"output_router_logits": False}

BLT_PART = {"hidden_size_global": 32, "num_hidden_layers": 1}
COMPASS_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
GEMMA3N = {"num_kv_shared_layers": 2}
GEMMA4 = {
    "num_kv_shared_layers": 2,
    "per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}},
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
LLAMA4 = {"moe_layers": [1, 3], "interleave_moe_layer_step": 2}
QWEN4 = {
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 2,
}
ZAMBA = {"attention_hidden_size": 64, "attention_head_dim": 32}

OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {
        "use_cache": False,
        "encoder_hash_byte_group_vocab": 64,
        "patcher_config": {"num_hidden_layers": 1},
        "encoder_config": BLT_PART,
        "decoder_config": BLT_PART,
    },
    "codegen": {"n_head": 4},
    "cohere2_moe": {"mlp_layer_types": DENSE_FIRST},
    "cohere_compass_text": {
        "layer_types": SLIDING,
        "rope_parameters": dict.fromkeys(SLIDING, COMPASS_ROPE),
    },
    "dbrx": {"attn_config": {"clip_qkv": 8.0, "rope_theta": 1e4}} | NO_ROUTER_LOSS,
    "deepseek_v2": {"first_k_dense_replace": 1},
    "deepseek_v4": {
        "head_dim": 16,
        "o_groups": 2,
        "o_lora_rank": 8,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
    "doge": NO_ROUTER_LOSS,
    "dots1": {"n_shared_experts": 1, "first_k_dense_replace": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n": {
        "text_config": GEMMA3N,
        "vision_config": {"architecture": "test_resnet"},
        "audio_config": {"conf_num_hidden_layers": 1},
    },
    "gemma3n_text": GEMMA3N,
    "gemma4": {"text_config": GEMMA4},
    "gemma4_text": GEMMA4 | GEMMA4_EXPERTS,
    "gemma4_unified": {"text_config": GEMMA4},
    "gemma4_unified_text": GEMMA4,
    "git": {"vision_config": {"image_size": 32}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 6},
    "granitemoe": NO_ROUTER_LOSS,
    "granitemoe_swa": NO_ROUTER_LOSS,
    "granitemoehybrid": {"layer_types": HYBRID} | NO_ROUTER_LOSS,
    "granitemoeshared": {"shared_intermediate_size": 16} | NO_ROUTER_LOSS,
    "hrm_text": {"num_layers_per_stack": 4, "num_hidden_layers": 32},
    "inkling_text": {"mlp_layer_types": DENSE_FIRST},
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4": {"text_config": LLAMA4},
    "llama4_text": LLAMA4,
    "longcat_flash": {"head_dim": 8, "num_hidden_layers": 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 24},
    "minimax_m3_vl_text": {"mlp_layer_types": DENSE_FIRST},
    "qwen4_exp": {"text_config": QWEN4},
    "qwen4_exp_text": QWEN4,
    # Hashed attention draws its rotations, and axial positions fit only one length.
    "reformer": {
        "attn_layers": ["local"] * 4,
        "axial_pos_embds": False,
        "local_attn_chunk_length": 16,
    },
    "roc_bert": {"shape_vocab_size": 16, "shape_embed_dim": 8, "pronunciation_embed_dim": 8},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": ZAMBA,
    "zaya": {"num_experts_per_tok": 1, "router_hidden_size": 16},
}
