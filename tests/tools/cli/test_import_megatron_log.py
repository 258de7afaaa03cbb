"""`ppc import --megatron`, on the table of arguments in a log."""

import pytest
from test_import import run, said

FLAGS = """--num-layers 8 --hidden-size 64 --num-attention-heads 8 --seq-length 32 --bf16
--position-embedding-type rope --disable-bias-linear --vocab-size 1000 --micro-batch-size 1
--global-batch-size 32 --pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 2
--num-experts 4 --moe-layer-freq [0,0,1,1,1,1,1,1] --attention-backend unfused
--recompute-granularity selective --recompute-modules mlp moe"""
ARGUMENTS = {
    "add_bias_linear": False,
    "attention_backend": "AttnBackend.unfused",
    "bf16": True,
    "data_parallel_size": 8,
    "exp_avg_dtype": "torch.float32",
    "fp16": False,
    "global_batch_size": 32,
    "group_query_attention": False,
    "hidden_size": 64,
    "img_h": 224,
    "masked_softmax_fusion": True,
    "micro_batch_size": 1,
    "moe_layer_freq": [0, 0, 1, 1, 1, 1, 1, 1],
    "num_attention_heads": 8,
    "num_experts": 4,
    "num_layers": 8,
    "num_query_groups": 1,
    "overlap_p2p_comm": True,
    "own_switch": False,
    "padded_vocab_size": None,
    "params_dtype": "torch.bfloat16",
    "pipeline_model_parallel_size": 2,
    "position_embedding_type": "rope",
    "recompute_granularity": "selective",
    "recompute_modules": ["mlp", "moe"],
    "seq_length": 32,
    "tokenizer_type": "HuggingFaceTokenizer",
    "virtual_pipeline_model_parallel_size": 2,
    "world_size": 16,
}
PADDED = " > padded vocab (size: 1000) with 24 dummy tokens (new size: 1024)"
NODE = ("--devices-per-node", 8)


def log(line="{}\n", **changes):
    rows = [f"  {k} {'.' * (48 - len(k))} {v}" for k, v in (ARGUMENTS | changes).items()]
    lines = [f"{'-' * 24} arguments {'-' * 24}", *rows, f"{'-' * 20} end of arguments {'-' * 21}"]
    return "".join(line.format(each) for each in [*lines, PADDED])


@pytest.mark.parametrize(
    "text",
    [
        log(),
        log("[default0]:{}\r\n"),
        log("2025-01-01 10:00:00 \x1b[36m(rank 0)\x1b[0m {}\x1b[0m\n"),
        log("0: {}\n1: cpu_adam ............... [NO] ....... [OKAY]\n"),
        log(hidden_size=128) + log(),
        b"\xff\0 step\n" * 600_000 + log().encode(),
    ],
    ids=range(6),
)
def test_a_log_gives_the_model_of_its_flags(ppc, text):
    expected = run(ppc, *NODE, "--nodes", 2, megatron=FLAGS)["written"]
    assert run(ppc, *NODE, megatron=text)["written"] == expected


@pytest.mark.parametrize(
    "text, words, status, message",
    [
        (log(), (), 2, "give --devices-per-node"),
        (log(), ("--devices-per-node", 6), 1, "16 ranks do not fill"),
        (log()[:900], NODE, 2, "has no end"),
        (log().replace(PADDED, ""), NODE, 2, "--vocab-size"),
        (log(own_switch=True), NODE, 2, "--ignore-flag own-switch"),
        (log(**{"x" * 50: 3}), NODE, 2, "does not know"),
        (log(fp4="e2m1"), NODE, 2, "--fp4-format"),
    ],
    ids=range(7),
)
def test_bad_logs(ppc, text, words, status, message):
    assert message in said(run(ppc, *words, megatron=text, status=status))
