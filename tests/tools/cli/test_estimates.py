"""The estimates of an imported transformer, against published formulas and each other."""

import json

import pytest

H, S, B, HEADS, LAYERS = 4096, 2048, 2, 32, 8
GPT = (
    f"--num-layers {LAYERS} --hidden-size {H} --num-attention-heads {HEADS} --seq-length {S} "
    f"--max-position-embeddings {S} --vocab-size 51200 --micro-batch-size {B} "
    "--global-batch-size 64"
)
UNFUSED = "--bf16 --attention-backend unfused"
TENSOR = "--tensor-model-parallel-size 4"


def imported(ppc, flags, *words):
    cluster = ("--nodes", 1, "--devices-per-node", 8, "--device", "a100-80gb")
    ppc.json("import", "--megatron", f"{GPT} {flags}", *cluster, *words, "-o", "m.json")
    return json.loads((ppc.folder / "m.json").read_text())


def block(ppc, flags, *words):
    return imported(ppc, flags, *words)["layers"][1]["cost"]


def step(ppc, flags):
    imported(ppc, flags)
    return ppc.json("simulate", "m.json")


# Korthikanti et al., Table 2, in units of s b h. The layer's input is counted by its stage.
@pytest.mark.parametrize(
    "flags, units, input_units",
    [
        (UNFUSED, 34 + 5 * HEADS * S / H, 2),
        (f"{UNFUSED} {TENSOR}", 10 + 24 / 4 + 5 * HEADS * S / H / 4, 2),
        (f"{UNFUSED} {TENSOR} --sequence-parallel", (34 + 5 * HEADS * S / H) / 4, 2 / 4),
        (f"{UNFUSED} {TENSOR} --recompute-granularity selective", 10 + 24 / 4, 2),
        ("--bf16", 34, 2),
        ("--bf16 --fp8-format hybrid", 34 - 2 - 4 + 1, 2),
        ("--bf16 --spec local --transformer-impl transformer_engine", 34 + 5 * HEADS * S / H, 2),
        (f"{UNFUSED} --attention-softmax-in-fp32", 34 + 5 * HEADS * S / H, 2),
        (
            f"{UNFUSED} --attention-softmax-in-fp32 --no-masked-softmax-fusion",
            34 + 9 * HEADS * S / H,
            2,
        ),
        (f"--bf16 --swiglu --ffn-hidden-size {H}", 18 + 6, 2),
        (f"--bf16 --swiglu --ffn-hidden-size {H} --no-bias-swiglu-fusion", 18 + 10, 2),
    ],
)
def test_activations(ppc, flags, units, input_units):
    assert int(block(ppc, flags)["activation_bytes"]) == (units - input_units) * S * B * H


# The table in Megatron's description of its distributed optimizer.
@pytest.mark.parametrize(
    "precision, whole, sharded",
    [("--fp16", 20, 4 + 16 / 8), ("--bf16", 18, 6 + 12 / 8), ("", 16, 8 + 8 / 8)],
)
def test_bytes_for_each_parameter(ppc, precision, whole, sharded):
    for more, size in (("", whole), ("--use-distributed-optimizer", sharded)):
        cost = block(ppc, f"{precision} {more}")
        assert int(cost["parameter_bytes"]) == (12 * H * H + 13 * H) * size


def test_the_flops_take_their_time_at_the_sustained_speed(ppc):
    slow, fast = (block(ppc, "--bf16", "--tflops", each) for each in (50, 100))
    for name in ("backward_weight_us", "forward_us"):
        attention = 2 * B * S * S * H / 0.78 if name == "forward_us" else 0
        assert slow[name] - fast[name] == pytest.approx((24 * B * S * H * H + attention) / 1e8)


def test_recomputation_trades_time_for_memory(ppc):
    full = "--recompute-granularity full --recompute-method"
    steps = [
        step(ppc, f"{UNFUSED} {flags}")
        for flags in (
            "",
            f"{full} block --recompute-num-layers 2",
            f"{full} block --recompute-num-layers 5",
            f"{full} uniform --recompute-num-layers 1",
        )
    ]
    again = [each["time_us"]["recomputation"] for each in steps]
    assert again == pytest.approx([again[3] * count / LAYERS for count in (0, 2, 5, LAYERS)])
    peaks = [each["peak_bytes"] for each in steps]
    assert again[3] > 0 and peaks == sorted(set(peaks), reverse=True)


def test_overlap_hides_the_reduction(ppc):
    plain, hidden = (
        step(ppc, f"--bf16 {flags}")["time_us"]["data"] for flags in ("", "--overlap-grad-reduce")
    )
    parameters = LAYERS * (12 * H * H + 13 * H) + (51200 + S + 2) * H
    assert plain == pytest.approx(2 * 7 / 8 * 4 * parameters / (0.76 * 300e3), rel=0.01)
    assert hidden == 0


def test_the_room_beside_the_tensors_decides_a_verdict(ppc):
    flags = "--bf16 --use-distributed-optimizer --micro-batch-size 8 --attention-backend unfused"
    imported(ppc, flags)
    [error] = ppc.errors("compile", "m.json")
    assert 73 << 30 < error["witness"]["needed_bytes"] < 80 << 30
    assert "needs an estimated" in error["message"]
    assert any("7.36 GiB of the device for CUDA" in note for note in error["notes"])
    assert "ppc tune" in error["help"] and "raise" not in error["help"]
    imported(ppc, flags, "--memory-gib", 80)
    ppc.json("compile", "m.json")


def test_a_config_alone_lists_what_it_leaves_off(ppc, samples):
    def assumed(*words):
        job = ("--nodes", 2, "--devices", 8, "--tensor", 4, "--micro-batch", 1, "--dtype", "bf16")
        report = ppc.json("import", "--hf-config", samples / "import", *job, *words, "-o", "m.pb")
        return " ".join(report["assumed"]), ppc.json("simulate", "m.pb")["peak_bytes"]

    (plain, more), (told, less) = assumed(), assumed("--zero", 1, "--sequence-parallel")
    for words in ("sequence parallelism is off", "no ZeRO, or distributed optimizer"):
        assert words in plain and words not in told
    assert less < 0.6 * more


@pytest.mark.parametrize("more, dtype", [((), "BF16"), (("--dtype", "f32"), "F32")])
def test_a_config_alone_trains_as_it_was_saved(ppc, samples, more, dtype):
    config = json.loads((samples / "import" / "config.json").read_text())
    ppc.write("config.json", json.dumps(config | {"torch_dtype": "bfloat16"}))
    job = ("--nodes", 1, "--devices", 1, "--micro-batch", 1, *more)
    ppc.json("import", "--hf-config", "config.json", *job, "-o", "m.json")
    model = json.loads((ppc.folder / "m.json").read_text())
    assert model["layers"][0]["outputs"][0]["dtype"] == dtype


@pytest.mark.parametrize("more, is_proved", [((), True), (("--zero", 3), False)])
def test_a_peak_is_not_proved_for_shards_that_were_not_counted(ppc, more, is_proved):
    base = """layers { outputs { dtype: F32 requires_grad: true }
                cost { parameter_bytes: 16 memory {}
                       state { weight_bytes: 4 gradient_bytes: 4 optimizer_bytes: 8 } } }
              cluster { nodes: 1 devices_per_node: 3 memory_bytes: 1000 } batch { micro: 1 }"""
    ppc.json("import", "--model", ppc.write("base.txtpb", base), *more, "-o", "m.pb")
    assert any("fits" in line for line in ppc.json("compile", "m.pb")["proved"]) == is_proved


def test_a_scripts_data_loader_makes_a_mask_of_all_pairs(ppc):
    def transient(more):
        long = "--bf16 --seq-length 32768 --max-position-embeddings 32768"
        script = ppc.write(
            "job.sh", f"torchrun --nproc-per-node 8 pretrain_gpt.py {GPT} {long} {more}"
        )
        ppc.json("import", "--megatron", script, "-o", "m.json")
        layer = json.loads((ppc.folder / "m.json").read_text())["layers"][1]
        return int(layer["cost"]["memory"]["forward"]["bytes"])

    assert transient("") - transient("--no-create-attention-mask-in-dataloader") == B * 32768**2


def test_estimates_are_not_carried_over_to_other_axes(ppc):
    imported(ppc, "--bf16 --use-distributed-optimizer")
    ppc.json("import", "--model", "m.json", "--global-batch", 128, "-o", "other.json")
    [error] = ppc.errors(
        "import",
        "--model",
        "m.json",
        "--devices",
        2,
        "--global-batch",
        16,
        "-o",
        "other.json",
        status=2,
    )
    assert "estimated for other axes" in error["message"]


def test_a_precision_that_the_device_lacks(ppc):
    job = ("--megatron", f"{GPT} --bf16 --fp8-format hybrid", "--nodes", 1, "--devices", 8)
    for device, count in (("a100-80gb", 1), ("h100", 0)):
        warnings = ppc.json("import", *job, "--device", device, "-o", "m.pb")["diagnostics"]
        assert ["trains in fp8" in each["message"] for each in warnings] == [True] * count


def test_an_ignored_tokenizer_leaves_the_vocabulary_unknown(ppc):
    flags = GPT.replace("--vocab-size 51200", "--own-tokenizer llama")
    job = ("--megatron", flags, "--nodes", 1, "--devices", 8, "--ignore-flag", "own-tokenizer")
    [error] = ppc.errors("import", *job, "-o", "m.pb", status=2)
    assert "--vocab-size" in error["help"]
