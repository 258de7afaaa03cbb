"""`ppc import --megatron`: the job that each flag gives, or its refusal."""

import json

import pytest
from test_import import batch_of, run, said

SHAPE = "--num-layers 4 --hidden-size 64 --num-attention-heads 8 --seq-length 32"
PLAIN = "--position-embedding-type rope --disable-bias-linear --normalization RMSNorm"
JOB = f"{SHAPE} {PLAIN} --bf16 --micro-batch-size 2"
TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
FULL = "--recompute-granularity full --recompute-method"
SELECTIVE = "--recompute-granularity selective --recompute-modules"
EXPERTS = "--num-experts 8 --moe-ffn-hidden-size 32"
LATENT = "--multi-latent-attention --q-lora-rank 24 --kv-lora-rank 16 --qk-head-dim 8"
LATENT += " --qk-pos-emb-head-dim 4 --v-head-dim 6"
ATTENTION, MLP = 4 * 64 * 64, 2 * 64 * 256
BLOCK = ATTENTION + MLP + 2 * 64
DENSE = 4 * BLOCK + 1024 * 64 + 64
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 8,
    "vocab_size": 1000,
}


def job(ppc, flags, *words, status=0, vocabulary="--vocab-size 1024", **files):
    words += ("--nodes", 1, "--devices-per-node", 8)
    return run(ppc, *words, megatron=f"{JOB} {vocabulary} {flags}", status=status, **files)


def blocks(report):
    layers = report["written"]["layers"]
    return [x for x in layers if x["name"].startswith("block") for _ in range(x.get("repeat", 1))]


def cost(report, field):
    return float(blocks(report)[0]["cost"][field])


@pytest.mark.parametrize(
    "flags, more",
    [
        ("--num-query-groups 2", 0),
        ("--group-query-attention --num-query-groups 2", -4 * 2 * 64 * 48),
        ("--num-key-value-heads 2", -4 * 2 * 64 * 48),
        ("--glu-activation geglu", 4 * 64 * 256),
        ("--attention-output-gate --softmax-type learnable", 4 * (64 * 64 + 8)),
        ("--qk-l2-norm", 0),
        ("--embed-layernorm", 64),
        ("--deepspeed --num-experts 1 --topk 1", 0),
        ("--mtp-num-layers 2", 2 * (BLOCK + 2 * 64 * 64 + 3 * 64)),
        (LATENT, 4 * (64 * 44 + 8 * (24 * 12 + 16 * 14 + 6 * 64) - ATTENTION)),
        (f"{EXPERTS} --moe-layer-freq 3", 2 * (8 * 2 * 64 * 32 + 8 * 64 - MLP)),
        (
            f"{EXPERTS} --moe-layer-freq '([0]*1+3*[1])' --moe-shared-expert-intermediate-size 16",
            3 * (8 * 2 * 64 * 32 + 8 * 64 + 2 * 64 * 16 - MLP),
        ),
    ],
)
def test_parameters(ppc, flags, more):
    assert job(ppc, flags)["parameters"] == DENSE + more


@pytest.mark.parametrize(
    "flags, words, rows",
    [
        ("", (), 50304),
        ("--vocab-file /absent/gpt2-vocab.json", (), 50304),
        ("--vocab-file own.json --make-vocab-size-divisible-by 1", (), 3),
        (f"--vocab-size 1000 --make-vocab-size-divisible-by 96 {TP} 2", (), 1152),
        ("--vocab-size 1000 --no-pad-vocab-size", (), 1000),
        ("--tokenizer-type HuggingFaceTokenizer --pad-vocab-size-to 2000", (), 2000),
        ("--tokenizer-type Llama2Tokenizer", ("--vocab-size", 300), 384),
        ("--tokenizer-type Llama2Tokenizer", (), None),
        ("--tokenizer-type GPT2BPETokenizer --vocab-file absent.json", (), None),
        ("--vocab-size 1000 --extra-vocab-size 24", (), None),
    ],
)
def test_vocabulary(ppc, flags, words, rows):
    ppc.write("own.json", json.dumps({'":': 0, "{": 1, "\\": 2}))
    report = job(ppc, flags, *words, vocabulary="", status=0 if rows else 2)
    if rows:
        assert report["parameters"] == DENSE + (rows - 1024) * 64
    else:
        assert "--vocab-size" in said(report)


@pytest.mark.parametrize(
    "flags, bytes_for_each",
    [
        ("", 18),
        ("--optimizer sgd", 14),
        ("--use-distributed-optimizer", 6 + 12 / 8),
        ("--use-distributed-optimizer --num-distributed-optimizer-instances 2", 6 + 12 / 4),
        ("--use-megatron-fsdp", 18 / 8),
        ("--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads", 2 + 16 / 8),
        ("--use-torch-fsdp2", 18 / 8),
        ("--optimizer-cpu-offload", 6),
        ("--optimizer-cpu-offload --optimizer-offload-fraction 0.75", 9),
        ("--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype fp8", 11),
        ("--fp8-format hybrid", 20),
        ("--fp8-format hybrid --fp8-param-gather", 18),
        ("--deepspeed --zero-stage 0", 6 + 12 / 8),
        ("--deepspeed --no-pipeline-parallel --zero-stage 3", 18 / 8),
    ],
)
def test_state(ppc, flags, bytes_for_each):
    assert cost(job(ppc, flags), "parameter_bytes") == BLOCK * bytes_for_each


def test_the_experts_have_their_own_tensor_axis(ppc):
    flags = f"{EXPERTS} {TP} 4 --sequence-parallel --expert-model-parallel-size 8"
    (error,) = job(ppc, flags, status=1)["diagnostics"]
    assert error["code"] == "world-size-mismatch"
    report = job(ppc, flags + " --expert-tensor-parallel-size 1")
    assert cost(report, "parameter_bytes") == 18 * (ATTENTION / 4 + 10 * 64 + 2 * 64 * 32)


@pytest.mark.parametrize(
    "more, fewer",
    [
        ("--attention-backend unfused", ""),
        ("--transformer-impl local --use-flash-attn", ""),
        ("--data-impl mmap", "--data-impl mmap --use-flash-attn"),
        ("--data-impl mmap", "--data-impl mmap --recompute-activations"),
        ("--data-impl mmap", "--data-impl mmap --attention-dropout 0.0"),
        ("", "--hidden-dropout 0."),
        (f"{SELECTIVE} core_attn", f"{SELECTIVE} core_attn mlp"),
        (EXPERTS, f"{EXPERTS} --moe-layer-recompute"),
        (LATENT, f"{LATENT} {SELECTIVE} mla_up_proj"),
    ],
)
def test_what_is_held(ppc, more, fewer):
    assert cost(job(ppc, more), "activation_bytes") > cost(job(ppc, fewer), "activation_bytes")


@pytest.mark.parametrize(
    "flags, words, recomputed",
    [
        (f"{FULL} uniform --recompute-num-layers 1", (), [1, 1, 1, 1]),
        (f"{FULL} block --recompute-num-layers 1", (), [1, 0, 1, 0]),
        (f"{FULL} block --recompute-num-layers 1", ("--layers-per-stage", "2,4"), [1, 1, 0, 0]),
        ("--deepspeed --checkpoint-activations", (), [1, 1, 1, 1]),
    ],
)
def test_recomputed_blocks(ppc, flags, words, recomputed):
    assert ["recompute" in x for x in blocks(job(ppc, f"{PP} 2 {flags}", *words))] == recomputed


@pytest.mark.parametrize("skips, windowed", [("2", [1, 0, 1, 0]), ("[0,0,1,1]", [0, 0, 1, 1])])
def test_windows(ppc, skips, windowed):
    flags = f"--seq-length 65536 --window-size 127,0 --window-attn-skip-freq '{skips}'"
    times = [x["cost"]["forward_us"] for x in blocks(job(ppc, flags))]
    assert [time < max(times) for time in times] == windowed


@pytest.mark.parametrize(
    "flags, batch",
    [
        ("--global-batch-size 60 --decrease-batch-size-if-needed", 56),
        ("--global-batch-size 60 --decrease-batch-size-if-needed --rampup-batch-size 12 4 9", 56),
        ("--global-batch-size 64 --rampup-batch-size 8 8 1_000", 64),
        ("--step-batch-size-schedule '2.5B:64 0:8,1M:16'", 64),
        ("--step-batch-size-schedule '0:12 1B:64'", None),
        ("--global-batch-size 64 --rampup-batch-size 4 4 1000", None),
        ("--global-batch-size 64 --rampup-batch-size 8 4 1000", None),
        ("--global-batch-size 64 --rampup-batch-size 8 16 1000", None),
        ("--step-batch-size-schedule '0:8 1B:64' --num-virtual-stages-per-pipeline-rank 2", None),
    ],
)
def test_batches(ppc, flags, batch):
    report = job(ppc, f"{PP} 2 {flags}", status=0 if batch else 1)
    if batch:
        assert batch_of(report) == (batch, 2, batch // 8)
    else:
        assert [each["code"] for each in report["diagnostics"]] == ["batch-mismatch"]


@pytest.mark.parametrize(
    "flags, words, split",
    [
        ("--num-layers 10 --pp-partition-method 'type:transformer|embedding'", (), [3, 3, 3, 3]),
        ("--num-layers 8", (), [3, 2, 2, 3]),
        ("--num-layers 10", ("--layers-per-stage", "3,3,3,3"), [3, 3, 3, 3]),
    ],
)
def test_the_partition_of_deepspeed(ppc, flags, words, split):
    report = job(ppc, f"--deepspeed {PP} 4 {flags}", *words)
    assert report["written"]["partition"]["layers_per_stage"] == split


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--lr-made-up 1 --swiglue", "`--lr-made-up` or `--swiglue` (did you mean `--swiglu`?)"),
        ("--hybrid-override-pattern M-M-", "hybrid model"),
        ("--freeze-LM --decoder-seq-length 64", "freezes"),
        ("--tokenizer-type BertWordPieceCase", "another kind of job"),
        ("--use-checkpoint-args", "log"),
        ("--cuda-graph-impl local", "device memory"),
        ("--use-tp-pp-dp-mapping", "groups"),
        ("--optimizer soap", "`soap`"),
        ("--checkpoint-activations", "only Megatron-DeepSpeed"),
        (f"{FULL} uniform --recompute-num-layers 2", "set it to 1"),
        (f"{TP} 2 {FULL} uniform --distribute-saved-activations", "upper bound"),
        (f"{SELECTIVE} gdn", "`gdn`"),
        ("--deepspeed --deepspeed_config absent.json", "--zero"),
        ("--deepspeed --num-experts 4 8", "those of DeepSpeed"),
        (f"--deepspeed {PP} 2 --num-layers 5", "--layers-per-stage"),
        (f"{EXPERTS} {TP} 2", "--sequence-parallel"),
        (f"{EXPERTS} --moe-expert-capacity-factor 2 --moe-pad-expert-input-to-capacity", "even"),
        (f"{EXPERTS} --moe-layer-freq '[1]*3'", "3 entries"),
        (f"{EXPERTS} --moe-layer-freq '[1]*65536*65536'", "no list"),
        (f"{EXPERTS} --moe-layer-freq '[1,2,0,0]'", "no list"),
        ("--expert-model-parallel-size 2", "no experts"),
        ("--window-size 128", "two whole numbers"),
        ("--rampup-batch-size 8 8", "three whole numbers"),
        ("--step-batch-size-schedule '0:16 x'", "`x`"),
        (
            f"{PP} 2 --num-virtual-stages-per-pipeline-rank 2 --global-batch-size 64 "
            "--microbatch-group-size-per-virtual-pipeline-stage 4",
            "other activations",
        ),
    ],
)
def test_refusals(ppc, flags, words):
    assert words in said(job(ppc, flags, status=2))


def test_torchrun_starts_one_node_by_default(ppc):
    report = run(ppc, megatron=f"torchrun --nproc_per_node 4 pretrain_gpt.py {JOB}")
    assert batch_of(report) == (8, 2, 1)


def test_a_prediction_stage_has_a_copy_of_the_embedding(ppc):
    def held(ranks):
        report = job(ppc, f"--mtp-num-layers 1 --untie-embeddings-and-output-weights {PP} {ranks}")
        return int(report["written"]["layers"][-2]["cost"]["parameter_bytes"])

    assert held(2) - held(1) == 18 * 1024 * 64


def test_another_program_is_refused(ppc):
    text = f"torchrun --nnodes 1 --nproc-per-node 8 pretrain_t5.py {JOB} --vocab-size 1024"
    assert "`pretrain_t5.py`" in said(run(ppc, megatron=text, status=2))


def test_flags_that_leave_the_model_alone(ppc):
    flags = "--cuda-graph-impl none --hybrid-mlp-ratio 0.0 --mamba-state-dim 8 --sequence-parallel"
    flags += " --no-rope-fusion --own_logger x --fp32-residual-connection"
    report = job(ppc, flags, "--ignore-flag", "own-logger,fp32-residual-connection")
    assert report["written"] == job(ppc, "")["written"]
    assert any("--own-logger and --fp32-residual-connection" in x for x in report["assumed"])
    (listed,) = report["not_modelled"]
    assert "--no-rope-fusion" in listed


@pytest.mark.parametrize(
    "flags",
    [
        "--ffn-hidden-size 128",
        "--group-query-attention --num-query-groups 2",
        "--kv-channels 16",
        "--num-experts 4",
        "--multi-latent-attention",
        "--normalization LayerNorm",
        "--vocab-size 999",
    ],
)
def test_a_config_must_agree(ppc, flags):
    (error,) = job(ppc, flags, vocabulary="", hf_config=CONFIG, status=2)["diagnostics"]
    assert [where["file"] for where in error["locations"]] == ["megatron", "hf_config"]


def test_a_config_is_padded_only_by_flags_that_describe_it(ppc):
    words = ("--nodes", 1, "--devices-per-node", 8, "--seq-len", 32)
    alone = run(ppc, *words, hf_config=CONFIG, megatron="--bf16 --micro-batch-size 2")
    described = job(ppc, "--hidden-dropout 0", vocabulary="", hf_config=CONFIG)
    dropping = job(ppc, "", vocabulary="", hf_config=CONFIG)
    assert described["parameters"] - alone["parameters"] == 2 * 24 * 64
    assert cost(dropping, "activation_bytes") > cost(described, "activation_bytes")
