"""Small models for `ppc tune`, each with a memory limit under which its layouts differ."""

import json

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 14,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 2048}
CONFIGS = {
    "llama": LLAMA,
    "gpt2": {"model_type": "gpt2", "n_layer": 24, "n_embd": 3072, "n_head": 24, "n_positions": 4096}
    | {"vocab_size": 50257},
    "qwen2": LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 1024},
    "qwen3_moe": LLAMA | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 8, "head_dim": 64},
    "deepseek_v3": LLAMA
    | EXPERTS
    | {"model_type": "deepseek_v3", "num_key_value_heads": 32, "n_routed_experts": 8}
    | {"first_k_dense_replace": 3, "n_group": 1, "topk_group": 1},
}
CLUSTER = ("--nodes", 2, "--devices-per-node", 8, "--device", "a100-80gb")
BATCH = ("--global-batch", 64, "--seq-len", 4096)


def tune(ppc, name, *words, status=0):
    ppc.write("config.json", json.dumps(CONFIGS[name] if isinstance(name, str) else name))
    options = dict(zip((*CLUSTER, *BATCH)[::2], (*CLUSTER, *BATCH)[1::2], strict=True))
    usual = [word for pair in options.items() if pair[0] not in words for word in pair]
    return ppc.json("tune", "--hf-config", "config.json", *usual, *words, status=status)
