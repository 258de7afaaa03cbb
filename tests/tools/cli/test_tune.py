"""`ppc tune`: what it prints, and that the frameworks' own files give the same job back."""

import json
import math
import re
import shlex

import pytest
from tuned_jobs import CLUSTER, CONFIGS, LLAMA, tune

AXES = ("pipeline", "tensor", "context", "data")


def assert_is_that_job(ppc, model, layout):
    step = ppc.json("simulate", model)
    assert step["issued_step_time_us"] == pytest.approx(layout["step_time_us"], rel=1e-9)
    assert step["peak_bytes"] == layout["peak_bytes"]
    assert [each["layers"] for each in ppc.json("compile", model)["stages"]] == layout[
        "layers_per_stage"
    ]


def test_the_best_layouts_fit_and_differ(ppc):
    report = tune(ppc, "llama", "--memory-gib", 24, "-o", "best.txtpb")
    layouts = report["layouts"]
    times = [each["step_time_us"] for each in layouts]
    assert len({tuple(each[axis] for axis in AXES) for each in layouts}) == 5
    assert times == sorted(times)
    # Six FLOPs for each multiplied parameter, and six for each pair of a query and an earlier key.
    multiplied = 14 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 128256 * 4096
    flops = 64 * 4096 * 6 * (multiplied + 14 * 4096 * 4096)
    for each in layouts:
        seconds = each["step_time_us"] / 1e6
        assert math.prod(each[axis] for axis in AXES) == 16
        assert each["micro"] * each["accumulation"] * each["data"] == 64
        assert each["peak_bytes"] <= 24 << 30
        assert sum(each["time_us"].values()) == pytest.approx(each["step_time_us"])
        assert each["tokens_per_second"] == pytest.approx(64 * 4096 / seconds)
        assert each["utilisation"] == pytest.approx(flops / seconds / 16 / 312e12)
    assert_is_that_job(ppc, "best.txtpb", layouts[0])


def test_an_estimated_peak_is_never_called_proved(ppc):
    tune(ppc, "llama", "-o", "best.txtpb")
    report = ppc.json("compile", "best.txtpb")
    assert not any("peak" in line for line in report["proved"] + report["assumed"])
    [line] = report["estimated"]
    assert "fits in 72.64 GiB, which leaves 7.36 GiB for CUDA, NCCL and fragmentation" in line
    assert f"  estimated: {line}\n" in ppc.run("verify", "plan.pb").stdout


def test_tensor_parallelism_over_nodes_is_slow(ppc):
    def best(*words):
        return tune(ppc, "gpt2", "--for", "megatron", "--top", 1, *words)["layouts"][0]

    inside, across = (
        best("--tensor", 8, "--devices-per-node", n, "--nodes", 16 // n) for n in (8, 2)
    )
    assert across["time_us"]["tensor"] > 10 * inside["time_us"]["tensor"] > 0


def test_a_slow_network_favours_a_pipeline(ppc):
    fast, slow = (
        tune(ppc, "llama", "--for", "megatron", "--internode-gbps", gbps)["layouts"][0]
        for gbps in (6400, 10)
    )
    assert (fast["pipeline"], slow["pipeline"] > 1) == (1, True)


@pytest.mark.parametrize("name", CONFIGS)
def test_megatrons_flags_give_the_job_back(ppc, name):
    kinds = set()
    for memory in (("--memory-gib", 6.5 if name in ("llama", "mistral") else 10), ()):
        for layout in tune(ppc, name, "--for", "megatron", "--top", 4, *memory)["layouts"]:
            flags = ("--megatron", layout["flags"])
            report = ppc.json("import", *flags, *CLUSTER, *memory, "-o", "m.txtpb")
            assert len(report["not_modelled"]) == ("--cp-comm-type" in layout["flags"])
            assert_is_that_job(ppc, "m.txtpb", layout)
            kinds.add(layout["recompute"] == "none")
    assert kinds == {True, False}


def test_a_model_that_megatron_lacks_gets_only_its_layout(ppc):
    [layout] = tune(
        ppc, LLAMA | {"model_type": "gemma2", "vocab_size": 50257}, "--for", "megatron", "--top", 1
    )["layouts"]
    assert "--hidden-size" not in layout["flags"] and "only the layout" in layout["remarks"][0]
    files = ("--megatron", layout["flags"], "--hf-config", "config.json")
    ppc.json("import", *files, *CLUSTER, "-o", "m.txtpb")
    assert_is_that_job(ppc, "m.txtpb", layout)


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
@pytest.mark.parametrize(
    "gib, zero", [(70, ()), (36, ()), (100, ("--zero", 0)), (70, ("--zero", 2))]
)
def test_deepspeeds_config_gives_the_job_back(ppc, dtype, gib, zero):
    limit = ("--memory-gib", gib)
    more = (*limit, *zero)
    for layout in tune(ppc, "qwen2", "--for", "deepspeed", "--dtype", dtype, *more)["layouts"]:
        assert layout["tensor"] == 1 and (layout["pipeline"] == 1 or layout["zero"] < 2)
        ppc.write("ds.json", json.dumps(layout["config"]))
        files = ("--deepspeed", "ds.json", "--hf-config", "config.json")
        options = shlex.split(layout["import_options"])
        ppc.json("import", *files, *options, *CLUSTER, *limit, "-o", "m.txtpb")
        assert_is_that_job(ppc, "m.txtpb", layout)


@pytest.mark.parametrize("device, dtype", [("v100-32gb", "f16"), ("h100", "f32")])
def test_where_megatron_cannot_fuse_attention(ppc, device, dtype):
    limit = ("--device", device, "--memory-gib", 14)
    words = ("--for", "megatron", *limit, "--dtype", dtype, "--top", 8)
    layouts = tune(ppc, "qwen3_moe", *words)["layouts"]
    assert any("core_attn" in each["flags"] for each in layouts)
    for layout in layouts:
        assert layout["context"] == 1
        assert ("--no-moe-grouped-gemm" in layout["flags"]) == (dtype == "f16")
        flags = ("--megatron", layout["flags"] + " --attention-backend unfused")
        ppc.json("import", *flags, *CLUSTER[:4], *limit, "-o", "m.txtpb")
        assert_is_that_job(ppc, "m.txtpb", layout)


def test_it_says_what_the_trainer_must_turn_on(ppc):
    [layout] = tune(ppc, "llama", "--tensor", 2, "--context", 1, "--top", 1)["layouts"]
    assert layout["sequence_parallel"] and "tensor=2, sequence_parallel=True" in layout["call"]
    [layout] = tune(ppc, "llama", "--for", "megatron", "--tensor", 2, "--top", 1)["layouts"]
    assert "CUDA_DEVICE_MAX_CONNECTIONS=1" in layout["remarks"][-1]


def test_what_is_given_is_kept(ppc):
    given = ("--stages", 2, "--expert", 4, "--zero", 1, "--micro-batch", 2, "--schedule", "zb-v")
    for each in tune(ppc, "qwen3_moe", *given, "--recompute")["layouts"]:
        names = ("pipeline", "expert", "zero", "micro", "schedule", "recompute")
        assert [each[name] for name in names] == [2, 4, 1, 2, "ZB_V", "full"]


def test_if_nothing_fits_it_says_what_would(ppc):
    tight = ("--for", "megatron", "--memory-gib", 4)
    [error] = tune(ppc, "llama", *tight, "-o", "m.txtpb", status=1)["diagnostics"]
    assert error["code"] == "out-of-memory" and not (ppc.folder / "m.txtpb").exists()
    assert "of --device v100-16gb" in error["help"]
    nodes = int(re.search(r"with --nodes (\d+)", error["help"])[1])
    assert tune(ppc, "llama", *tight, "--nodes", nodes)["layouts"]
    for fewer in range(3, nodes):
        tune(ppc, "llama", *tight, "--nodes", fewer, status=1)


@pytest.mark.parametrize(
    "words, status, text",
    [
        (("--for", "deepspeed", "--stages", 1, "--global-batch", 7), 1, "a batch of 7 over 16"),
        (("--for", "megatron", "--zero", 3), 1, "with the given --zero"),
        (("--tensor", 3), 1, "with the given --tensor"),
        (("--schedule", "fast"), 2, "--schedule cannot be"),
        (("--memory-gib", "nan"), 2, "not a number"),
        (("--vocab-size", "32k"), 2, "32k is not a whole number from 1 to 2147483647"),
        (("--top", 0), 2, "0 is not a whole number from 1 to 100"),
        (("--device", "v100-32gb", "--dtype", "bf16"), 2, "has no bf16"),
        (("--device", "tpu"), 2, "does not know the device"),
        (("--nodes", 2**30), 2, "past the limit"),
        (("-o", "config.json"), 2, "config.json"),
        (("-o", "a.json", "--html", "./a.json"), 2, "the same file"),
    ],
)
def test_bad_requests(ppc, words, status, text):
    [error] = tune(ppc, "llama", *words, status=status)["diagnostics"]
    assert text in error["message"]
    assert json.loads((ppc.folder / "config.json").read_text()) == LLAMA


def test_1f1b_goes_by_its_usual_name(ppc):
    named = [tune(ppc, "llama", "--schedule", each)["layouts"] for each in ("1F1B", "ONE_F_ONE_B")]
    assert named[0] == named[1]
