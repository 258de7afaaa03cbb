"""Compares what ppc makes of Megatron's flags with what megatron-core makes of them."""

import argparse
import random
import subprocess
import sys
from pathlib import Path

from megatron.training.arguments import add_megatron_arguments

CLUSTER = ("--nodes", 1, "--devices-per-node", 8)


def test_every_flag_is_classed(ppc):
    parser = add_megatron_arguments(argparse.ArgumentParser())
    flags = [x for action in parser._actions for x in action.option_strings if x[:2] == "--"]
    assert len(flags) > 900
    ppc.write("flags", " ".join(f"{flag} 1" for flag in [*flags, "--qqqq"]))
    errors = ppc.errors("import", "--megatron", "flags", *CLUSTER, "-o", "m.json", status=2)
    assert errors[0]["message"].startswith("ppc does not know `--qqqq`, and so")


def random_flags(chance):
    def maybe(flags, odds=0.5):
        return [flags] if chance.random() < odds else []

    def size(name, unit=8):
        return f"--{name} {unit * chance.randint(1, 5)}"

    tensor = chance.choice([1, 2])
    flags = [
        "--num-layers 4 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 24",
        "--transformer-impl local --use-cpu-initialization --no-initialization --no-rope-fusion",
        "--no-gradient-accumulation-fusion --no-persist-layer-norm --no-masked-softmax-fusion",
        f"--no-moe-grouped-gemm --vocab-size {chance.randint(100, 999)} --micro-batch-size 1",
        f"--tensor-model-parallel-size {tensor} --pipeline-model-parallel-size 2",
        "--sequence-parallel",
        size("hidden-size", 32),
        chance.choice(["--global-batch-size 32", "--step-batch-size-schedule '0:16 1M:32'"]),
        chance.choice(["--bf16", "--fp16", "--bf16 --grad-reduce-in-bf16", ""]),
        *maybe("--num-layers-per-virtual-pipeline-stage 1"),
        *maybe(size("ffn-hidden-size")),
        *maybe("--swiglu"),
        *maybe("--normalization RMSNorm"),
        *maybe("--disable-bias-linear"),
        *maybe("--add-qkv-bias"),
        *maybe("--qk-layernorm"),
        *maybe("--untie-embeddings-and-output-weights"),
        *maybe("--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"),
        *maybe("--recompute-granularity full --recompute-method block --recompute-num-layers 1"),
        *maybe("--window-size 7,0 --window-attn-skip-freq 2", 0.2),
    ]
    if chance.random() < 0.3:
        flags += ["--multi-latent-attention --position-embedding-type rope --rope-type rope"]
        flags += [size(x) for x in ("kv-lora-rank", "qk-head-dim", "v-head-dim")]
        # Without Transformer Engine, only a narrow query can have a norm.
        flags += maybe(size("q-lora-rank"), 1 if "--qk-layernorm" in flags else 0.5)
        flags += maybe(size("qk-pos-emb-head-dim"))
    else:
        flags += maybe("--position-embedding-type rope") + maybe(size("kv-channels"))
        flags += maybe("--group-query-attention --num-query-groups 2")
        flags += maybe("--attention-output-gate", 0.2) + maybe("--softmax-type learnable", 0.2)
    if chance.random() < 0.5:
        flags += [size("num-experts", 2), "--expert-tensor-parallel-size 1"]
        flags += maybe("--expert-model-parallel-size 2") + maybe(size("moe-ffn-hidden-size"))
        shared = size("moe-shared-expert-intermediate-size") + " --disable-bias-linear"
        flags += maybe(" ".join([shared, *maybe("--moe-shared-expert-gate")]))
        flags += maybe("--moe-layer-freq " + chance.choice(["2", "3", "'([0]+[1]*3)'"]))
    return " ".join(flags)


def test_flags_and_logs_give_the_model_that_megatron_builds(ppc):
    chance = random.Random(0)
    jobs = [random_flags(chance) for _ in range(30)]
    built = subprocess.run(
        [sys.executable, Path(__file__).with_name("megatron_job.py")],
        input="\n".join(jobs),
        cwd=ppc.folder,
        capture_output=True,
        text=True,
    )
    assert built.returncode == 0, built.stderr
    counts = [line for line in built.stdout.splitlines() if line.isdigit()]
    for number, (flags, count) in enumerate(zip(jobs, counts, strict=True)):
        report = ppc.json("import", "--megatron", flags, *CLUSTER, "-o", "flags.json")
        assert report["parameters"] == int(count), flags
        ppc.json("import", "--megatron", f"{number}.log", "--devices-per-node", 8, "-o", "log.json")
        assert (ppc.folder / "log.json").read_text() == (ppc.folder / "flags.json").read_text()
