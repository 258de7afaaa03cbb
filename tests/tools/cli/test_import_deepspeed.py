"""`ppc import --deepspeed`: the optimizer, the keys that cannot be modelled, and other files."""

import pytest
from test_import import KEYS, LAYERS, batch_of, run, said

HIDDEN = 256
MODEL = {"model_type": "gpt2", "n_layer": 4, "n_embd": HIDDEN, "n_head": 4, "vocab_size": 512}
BF16 = {"bf16": {"enabled": True}}
IN_F32 = {"data_types": {"grad_accum_dtype": "fp32"}}


def zero(stage, **keys):
    return {"zero_optimization": {"stage": stage, **keys}}


def imported(ppc, config, *words, status=0, model=MODEL):
    cluster = ("--nodes", 1, "--devices-per-node", 8, "--seq-len", 64)
    config = {KEYS[1]: 1, **config}
    return run(ppc, *cluster, *words, hf_config=model, deepspeed=config, status=status)


def block(report):
    return report["written"]["layers"][1]["cost"]


@pytest.mark.parametrize(
    "config, stages, size",
    [
        (BF16, 1, 2 + 2 + 16),
        (BF16, 2, 2 + 2 + 2 + 12 / 4),
        (BF16 | zero(1), 2, 2 + 2 + 16 / 4),
        (BF16 | zero(1) | IN_F32, 2, 2 + 2 + 4 + 12 / 4),
        (BF16 | zero(2), 1, 2 + (2 + 16) / 8),
        (BF16 | zero(2) | IN_F32, 1, 2 + (4 + 12) / 8),
        ({"fp16": {"enabled": True}}, 2, 2 + 2 + 16),
        (BF16 | zero(3, mics_shard_size=4), 1, (2 + 2 + 16) / 4),
        (BF16 | zero(3, cpu_offload=True, offload_param={"device": "cpu"}), 1, 2 / 8),
        (zero(0, offload_optimizer={"device": "cpu"}), 1, 4 + 4 + 8),
        ({"optimizer": {"type": "SGD", "params": {"momentum": 0.9}}}, 1, 4 + 4 + 4),
    ],
)
def test_the_bytes_of_a_parameter(ppc, config, stages, size):
    cost = block(imported(ppc, config, "--stages", stages))
    assert int(cost["parameter_bytes"]) == pytest.approx(size * (12 * HIDDEN + 13) * HIDDEN, abs=1)


@pytest.mark.parametrize(
    "config, stages, overlaps",
    [
        (zero(1), 1, False),
        (zero(1, overlap_comm=True), 1, True),
        (zero(1, overlap_comm=True), 2, False),
        (zero(1, overlap_comm=True) | IN_F32, 1, False),
        (zero(0, overlap_comm=True), 1, False),
    ],
)
def test_when_the_reduction_overlaps(ppc, config, stages, overlaps):
    traffic = block(imported(ppc, BF16 | config, "--stages", stages))["traffic"]
    assert any(each.get("when") == "STAGE_END" for each in traffic) == overlaps


def backward_bytes(report):
    return int(block(report)["memory"]["backward"]["bytes"])


@pytest.mark.parametrize(
    "stage, overlaps, dtype, words, size",
    [
        (2, False, None, (), 2),
        (2, True, None, (), 2 + 2),
        (3, True, None, (), 2),
        (2, False, "fp32", (), 2 + 4),
        (2, True, "fp32", (), 2 + 2 + 4),
        (2, False, None, ("--megatron", "--deepspeed --no-pipeline-parallel --bf16"), 2),
    ],
)
def test_the_bucket_takes_memory(ppc, stage, overlaps, dtype, words, size):
    config = BF16 | {"communication_data_type": dtype}
    small, large = (
        backward_bytes(
            imported(ppc, config | zero(stage, reduce_bucket_size=n, overlap_comm=overlaps), *words)
        )
        for n in (1e3, 1e6)
    )
    assert large - small == size * (1e6 - 1e3)


def test_the_precision_of_megatron_must_be_enabled(ppc):
    flags = ("--megatron", "--deepspeed --bf16")
    assert "enables neither" in said(imported(ppc, {"bf16": {"enabled": False}}, *flags, status=2))


@pytest.mark.parametrize(
    "config, words",
    [
        (BF16 | IN_F32, "DeepSpeed would refuse"),
        (BF16 | {"data_types": {"param_dtype": "fp16"}}, "DeepSpeed would refuse"),
        (zero(3, mics_shard_size=3), "does not divide"),
        (zero(2, overlap_com=True), "did you mean `overlap_comm`"),
        (zero("auto"), "--zero"),
        (zero(2, offload_optimizer={"device": "auto"}), "the launcher chooses"),
        (zero(3, zero_hpz_partition_size=4), "second copy"),
        (zero(3, stage3_param_persistence_threshold=1e9), "whole"),
        (zero(3, leaf_module={"names": ["model"]}), "at once"),
        (zero(3, offload_optimizer={"device": "cpu", "ratio": 0.3}), "part of"),
        ({"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}, "16 bits"),
        ({"tensor_parallel": {"autotp_size": 2}}, "AutoTP"),
        ({"tensor_parallel": {"tp_size": 2}}, "DeepSpeed refuses it too"),
        ({"autotuning": {"enabled": True}}, "other batch sizes"),
        ({"expert_parallel": {"enabled": True}}, "experts"),
        ({"curriculum_learning": {"enabled": True}}, "sequence length"),
        ({"compression_training": {"a": {"shared_parameters": {"enabled": True}}}}, "dtypes"),
        ({"torch_autocast": {"enabled": True}}, "dtype"),
        ({"optimizer": {"type": "OneBitAdam"}}, "this optimizer"),
        ({"managed_gradient_accumulation": False}, "--accumulation"),
        ({"pipeline": {"stages": 4}}, "--stages"),
        ({"max_seq_len": 8192}, "as an option"),
    ],
)
def test_what_cannot_be_modelled_is_refused(ppc, config, words):
    assert words in said(imported(ppc, config, status=2))


def test_features_that_are_off_change_nothing(ppc):
    off = {
        "amp": {"enabled": False},
        "compression_training": {"a": {"shared_parameters": {"enabled": False}}},
        "sparse_gradients": False,
        "tensor_parallel": {"autotp_size": 0},
        **zero(3, zero_hpz_partition_size=1, mics_shard_size=-1, reduce_bucket_size="auto"),
    }
    assert imported(ppc, off)["written"] == imported(ppc, zero(3))["written"]
    usual = zero(3, leaf_module={"classes": ["MixtralSparseMoeBlock"], "names": []})
    assert imported(ppc, usual)["written"] == imported(ppc, zero(3))["written"]


def test_ulysses_is_a_context_axis(ppc):
    report = imported(ppc, {"sequence_parallel_size": 2, "data_parallel_size": 4})
    assert (report["written"]["cluster"]["context"], batch_of(report)) == (2, (4, 1, 1))
    assert "leave 4" in said(
        imported(ppc, {"sequence_parallel_size": 2, "data_parallel_size": 8}, status=1)
    )


def test_declared_layers_lose_their_peak_to_a_key_of_memory(ppc):
    model = LAYERS.replace("forward_us: 10", "memory { forward { bytes: 5 } }")
    for config, has_peak in (({}, True), ({"sparse_attention": {"mode": "fixed"}}, False)):
        report = run(ppc, model=model, deepspeed={KEYS[1]: 1, **config})
        assert ("memory" in report["written"]["layers"][0]["cost"]) == has_peak
        assert len(report["not_modelled"]) == (not has_peak)


@pytest.mark.parametrize(
    "open_keys, saved, words, dtype",
    [
        (["bf16"], "bfloat16", (), None),
        (["bf16"], "float16", ("--dtype", "bf16"), "BF16"),
        (["bf16"], None, (), None),
        (["bf16", "fp16"], "bfloat16", (), None),
        (["bf16", "fp16"], "bfloat16", ("--dtype", "f16"), "F16"),
    ],
)
def test_an_automatic_precision(ppc, open_keys, saved, words, dtype):
    config = {key: {"enabled": "auto"} for key in open_keys}
    model = {**MODEL, "torch_dtype": saved}
    report = imported(ppc, config, *words, model=model, status=0 if dtype else 2)
    if dtype:
        assert report["written"]["layers"][1]["outputs"][0]["dtype"] == dtype
    else:
        assert "--dtype" in said(report)


@pytest.mark.parametrize(
    "text, kind",
    [
        ("mixed_precision: bf16\ndistributed_type: DEEPSPEED\n", "Accelerate"),
        ('{\n "pipe-parallel-size": 2,\n "train_batch_size": 8,\n}', "GPT-NeoX"),
        ('{"hidden_size": 8, "model_type": "llama"}', "--hf-config"),
        ('[job]\ndump_folder = "x"\n\n[parallelism]\npipeline_parallel_degree = 2\n', "torchtitan"),
        ("name: x\ntrainer:\n  devices: 8\n  callbacks:\n    - a\n", "Lightning or NeMo"),
        ("base_model: x/y\ngradient_accumulation_steps: 4\n", "axolotl"),
        ("train_batch_size: 8\nzero_optimization:\n  stage: 3\n", "is YAML"),
        ("#!/bin/bash\ndeepspeed train.py\n", "--megatron"),
        ("import deepspeed\nconfig = {}\n", "is Python"),
        ('{"name": "x"}', "no key of DeepSpeed"),
    ],
)
def test_a_file_of_another_kind_is_named(ppc, text, kind):
    assert kind in said(run(ppc, "--micro-batch", 1, model=LAYERS, deepspeed=text, status=2))
