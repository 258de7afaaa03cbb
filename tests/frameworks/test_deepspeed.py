"""Compares ppc with DeepSpeed itself."""

import json
import random
from pathlib import Path

from deepspeed.runtime.config import DeepSpeedConfig

KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
LAYERS = 'layers { name: "a" outputs { dtype: F32 requires_grad: true } }'


class Axes:
    """DeepSpeed asks such an object for the number of replicas."""

    def __init__(self, replicas):
        self.replicas = replicas

    def get_data_parallel_world_size(self):
        return self.replicas


def random_config(chance, replicas):
    micro, steps = chance.randint(1, 8), chance.randint(1, 6)
    total = micro * steps * replicas + chance.choice([0, 0, 0, 1, micro, replicas])
    lines = []
    for key, size in zip(KEYS, (total, micro, steps), strict=True):
        value = chance.choice([size, size, size, f"{size}.0", f"{size}0e-1", "null"])
        if chance.random() < 0.03:
            value = chance.choice([0, -size, f'"{size}"', f"0{size}", "SIZE"])
        quote = chance.choice(['"', "'", ""])
        end = chance.choice([",", "", " # note", ", // note", " /* note */ ,"])
        lines += [f" {quote}{key}{quote} : {value}{end}"] * chance.choice([0] * 9 + [1] * 30 + [2])
    chance.shuffle(lines)
    return chance.choice(["\n", "\r\n"]).join(["{", *lines, "}"])


def test_batch_resolution(ppc, monkeypatch):
    monkeypatch.setattr("deepspeed.runtime.config.dist.get_rank", lambda: 0)
    ppc.write("base.txtpb", LAYERS)
    chance, accepted = random.Random(0), 0
    for _ in range(500):
        replicas = chance.randint(1, 6)
        text = random_config(chance, replicas)
        path = ppc.write("ds.json", text)
        try:
            config = DeepSpeedConfig(str(path), mpu=Axes(replicas))
            theirs = [getattr(config, key) for key in KEYS]
        except (AssertionError, TypeError, ValueError, ZeroDivisionError):
            theirs = None
        words = ["--model", "base.txtpb", "--deepspeed", path, "--nodes", 1, "--devices", replicas]
        report = json.loads(
            ppc.run("import", *words, "-o", "m.pb", "--format", "json", status=None).stdout
        )
        assert (list(report["batch"].values()) if report["ok"] else None) == theirs, (
            replicas,
            text,
        )
        accepted += report["ok"]
    assert 150 < accepted < 450


def record(ppc, samples, status):
    script = Path(__file__).with_name("deepspeed_pipeline.py")
    ppc.run(
        "record", "--timeout", 500, "--", *ppc.torchrun, script, samples, status=status, timeout=600
    )


def test_a_healthy_pipeline_verifies(ppc):
    record(ppc, 96, status=0)
    report = ppc.json("verify", "trace")
    assert report["diagnostics"] == []
    assert " 0 messages" not in report["proved"][0]


def test_a_short_last_batch(ppc):
    record(ppc, 100, status=1)
    (error,) = ppc.errors("verify", "trace")
    assert error["message"] == "rank 0 sends f32[4, 16], but rank 1 receives f32[8, 16]"
    assert error["witness"]["step"] == 4
