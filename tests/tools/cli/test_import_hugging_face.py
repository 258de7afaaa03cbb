"""The table of Hugging Face families, against what transformers builds from the same config."""

import random

import pytest
from hugging_face_client import block_costs, build, count, import_config

pytest.importorskip("transformers")

LAYERS = 6
SWITCH = [True, False]
# Every family gets every key, so a key that it reads and should not is noticed too.
COMMON = {
    "vocab_size": [200_001, 260_000],
    "hidden_size": [384, 768],
    "intermediate_size": [40, 56],
    "max_position_embeddings": [512, 1000],
    "tie_word_embeddings": SWITCH,
    "attention_bias": SWITCH,
    "qkv_bias": SWITCH,
    "use_bias": SWITCH,
    "enable_bias": SWITCH,
    "bias": SWITCH,
    "use_qk_norm": SWITCH,
    "moe_intermediate_size": [8, 24],
    "shared_expert_intermediate_size": [16, 72],
    "n_shared_experts": [0, 1, 3],
    "first_k_dense_replace": [0, 2, 9],
    "decoder_sparse_step": [1, 2, 4],
    "mlp_only_layers": [[], [1, 4], [0, 70]],
}
GROUPED = {"num_key_value_heads": [1, 2, 4], "head_dim": [16, 64], "mlp_bias": SWITCH}
LATENT = {
    "q_lora_rank": [None, 24],
    "kv_lora_rank": [8, 40],
    "qk_nope_head_dim": [16, 24],
    "qk_rope_head_dim": [8, 32],
    "v_head_dim": [8, 48],
    "n_routed_experts": [8, 16],
}
GPT2 = {"n_embd": [192], "n_head": [3], "n_positions": [77], "n_inner": [None, 72]}
FALCON = {
    "new_decoder_architecture": SWITCH,
    "multi_query": SWITCH,
    "parallel_attn": SWITCH,
    "num_kv_heads": [None, 1],
    "num_ln_in_parallel_attn": [None, 1, 2],
    "ffn_hidden_size": [None, 88],
}
EXPERTS = {**GROUPED, "num_experts": [8, 12], "num_local_experts": [9, 10]}
DENSE = "cohere gemma gemma2 gemma3_text granite llama mistral olmo olmo2 olmo3 phi3 qwen2 qwen3"
FAMILIES = {
    **dict.fromkeys([*DENSE.split(), "smollm3", "starcoder2"], GROUPED),
    **dict.fromkeys(["gpt_oss", "mixtral", "qwen2_moe", "qwen3_moe"], EXPERTS),
    "bloom": {"n_embed": [192], "n_head": [3]},
    "deepseek_v2": LATENT,
    "deepseek_v3": {**LATENT, "mlp_bias": SWITCH},
    "falcon": FALCON,
    "glm4_moe": {**GROUPED, "n_routed_experts": [8, 16]},
    "gpt2": GPT2,
    "gpt_neox": GROUPED,
    "gptj": GPT2,
    "olmoe": {key: values for key, values in EXPERTS.items() if key != "head_dim"},
    "opt": {"ffn_dim": [72]},
    "phi": {"num_key_value_heads": [1, 2], "qk_layernorm": SWITCH},
}
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 100}


@pytest.fixture(autouse=True)
def no_python(monkeypatch):
    monkeypatch.setenv("PPC_PYTHON", "no-such-python")


def blocks_of(model):
    return next(each for each in model.modules() if type(each).__name__ == "ModuleList")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_default(ppc, family):
    config = {"model_type": family}
    if family == "deepseek_v2":
        config["num_experts_per_tok"] = 2  # It has no default.
    if family == "glm4_moe":
        config["head_dim"] = 128  # Its default heads do not divide its default width.
    report = import_config(ppc, config)
    assert report["parameters"] == count(build(ppc, config))
    assert any("`vocab_size` is" in line for line in report["assumed"])


@pytest.mark.parametrize("family", FAMILIES)
def test_random_configs(ppc, family):
    choose = random.Random(family)
    for _ in range(16 if family == "falcon" else 6):
        keys = {**COMMON, **FAMILIES[family]}
        config = {key: choose.choice(keys[key]) for key in keys if choose.random() < 0.6}
        config |= {"model_type": family, "num_hidden_layers": LAYERS, "num_experts_per_tok": 2}
        config["num_attention_heads"] = 32
        model = build(ppc, config)
        report = import_config(ppc, config)
        assert report["parameters"] == count(model), config
        is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        assert bool(report["ties"]) == is_tied, config
        state, held = block_costs(report, "parameter_bytes"), list(map(count, blocks_of(model)))
        assert [each / state[0] for each in state] == pytest.approx([n / held[0] for n in held])


LISTED = ["sliding_attention", "full_attention", "full_attention"] * 2
ON = {"use_sliding_window": True}


@pytest.mark.parametrize(
    "family, keys",
    [
        *((family, {}) for family in ("gemma2", "gemma3_text", "gpt_oss", "olmo3", "mistral")),
        *((family, {}) for family in ("mixtral", "phi3", "starcoder2", "qwen2", "qwen3_moe")),
        *((family, {"layer_types": LISTED}) for family in ("gemma2", "gpt_oss", "mistral")),
        *((family, {**ON, "max_window_layers": 3}) for family in ("qwen2", "qwen3", "qwen2_moe")),
        ("gemma3_text", {"sliding_window_pattern": 3}),
        ("qwen3", {**ON, "layer_types": LISTED}),
        ("qwen3_moe", ON),
        ("smollm3", ON),
        ("smollm3", {**ON, "no_rope_layers": [0, 1, 1, 0, 0, 1]}),
    ],
)
def test_which_layers_have_a_window(ppc, family, keys):
    config = {"model_type": family, "num_hidden_layers": LAYERS, "head_dim": 64, **keys}
    built = build(ppc, {**config, "sliding_window": 16}).config
    types = getattr(built, "layer_types", None) or ["sliding_attention"] * LAYERS
    reports = (
        import_config(ppc, {**config, "sliding_window": size}, "--seq-len", 65536)
        for size in (16, 10**6)
    )
    narrow, wide = (block_costs(each, "forward_us") for each in reports)
    assert [a < b for a, b in zip(narrow, wide, strict=True)] == [
        bool(built.sliding_window) and each == "sliding_attention" for each in types
    ]


@pytest.mark.parametrize("family, key", [("gpt2", "resid_pdrop"), ("opt", "dropout")])
def test_dropout_keeps_a_mask(ppc, family, key):
    default, without = (
        import_config(ppc, {"model_type": family, **keys}, "--seq-len", 100)
        for keys in ({}, {key: 0.0})
    )
    held = [block_costs(each, "activation_bytes")[0] for each in (default, without)]
    assert held[0] - held[1] == 2 * 100 * 768


def test_kimi_is_deepseek_and_prediction_layers_are_left_out(ppc):
    keys = {"num_hidden_layers": 4, "num_nextn_predict_layers": 1}
    report = import_config(ppc, {"model_type": "kimi_k2", **keys})
    assert report["parameters"] == count(build(ppc, {"model_type": "deepseek_v3", **keys}))
    assert any("num_nextn_predict_layers" in line for line in report["assumed"])


def test_the_option_replaces_the_vocabulary(ppc):
    config = {**LLAMA, "model_type": "phi"}  # Its head has a bias.
    report = import_config(ppc, config, "--vocab-size", 128)
    assert report["parameters"] == count(build(ppc, {**config, "vocab_size": 128}))
    assert any("--vocab-size 128 replaces the 100" in line for line in report["assumed"])


@pytest.mark.parametrize(
    "key, value",
    [
        ("quantization_config", {"quant_method": "fp8"}),
        ("auto_map", {"AutoModel": "own.Model"}),
        ("architectures", ["LlavaLlamaForCausalLM"]),
        ("output_router_logits", True),
    ],
)
def test_what_is_left_out_is_listed(ppc, key, value):
    plain = {**LLAMA, "architectures": ["LLaMAForCausalLM"], "output_router_logits": False}
    assert import_config(ppc, plain)["not_modelled"] == []
    (line,) = import_config(ppc, {**plain, key: value})["not_modelled"]
    assert line.startswith(f"`{key}`")


@pytest.mark.parametrize(
    "keys, named",
    [
        ({"model_type": None}, "has no `model_type`"),
        ({"hidden_size": None}, "`hidden_size` has no value"),
        ({"head_dim": "auto"}, "`head_dim` must be a whole number"),
        ({"attention_dropout": "0.1"}, "`attention_dropout` must be a number"),
        ({"architectures": "LlamaForCausalLM"}, "must be a list of strings"),
        ({"model_type": "gemma2", "layer_types": LISTED}, "lists 6 layers, but the model has 2"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "there are only 8"),
        ({"model_type": "deepseek_v2"}, "`num_experts_per_tok` has no value"),
        ({"model_type": "deepseek_v3", "moe_layer_freq": 2}, "describes two models"),
        # These need Python.
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "`per_layer_config`"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "`add_cross_attention`"),
        ({"model_type": "opt", "word_embed_proj_dim": 32}, "`word_embed_proj_dim`"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "`linear_attention`"),
    ],
)
def test_no_key_that_changes_the_model_is_ignored(ppc, keys, named):
    assert named in import_config(ppc, {**LLAMA, **keys}, status=2)
