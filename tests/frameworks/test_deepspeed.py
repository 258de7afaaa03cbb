"""Compares ppc with DeepSpeed itself."""

import json
import random
import subprocess
from pathlib import Path

from deepspeed.runtime import config as deepspeed_config
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.zero import offload_config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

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


class Asked(dict):
    """An empty config that notes the keys that are looked for."""

    def __init__(self):
        self.keys_seen = set()

    def __contains__(self, key):
        self.keys_seen.add(key)
        return False

    def get(self, key, default=None):
        self.keys_seen.add(key)
        return default

    def keys(self):
        return self


def import_config(ppc, config, *words):
    path = ppc.write("ds.json", json.dumps({KEYS[1]: 1, **config}))
    done = ppc.run(
        "import", "--deepspeed", path, *words, "-o", "m.json", "--format", "json", status=None
    )
    return json.loads(done.stdout)


def test_every_key_is_known(ppc):
    def fields(model):
        names = [(name, field.alias or name) for name, field in model.model_fields.items()]
        return dict.fromkeys(name for pair in names for name in pair)

    asked = Asked()
    DeepSpeedConfig.__new__(DeepSpeedConfig)._initialize_params(asked)
    deepspeed_config.elasticity_enabled(asked)
    assert len(asked.keys_seen) > 50
    config = dict.fromkeys(asked.keys_seen - {KEYS[1]})
    config["fp16"], config["bf16"] = fields(DeepSpeedFP16Config), fields(DeepSpeedBF16Config)
    config["pipeline"] = dict.fromkeys(deepspeed_config.get_pipeline_config({}))
    config["zero_optimization"] = fields(DeepSpeedZeroConfig) | {
        "offload_param": fields(offload_config.DeepSpeedZeroOffloadParamConfig),
        "offload_optimizer": fields(offload_config.DeepSpeedZeroOffloadOptimizerConfig),
    }
    base = ppc.write("base.txtpb", LAYERS)
    report = import_config(ppc, config, "--model", base, "--nodes", 1, "--devices", 1)
    assert (report["diagnostics"], report["not_modelled"]) == ([], [])


def test_the_optimizer_is_the_one_that_the_engine_builds(ppc):
    jobs = [
        (
            {KEYS[1]: 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": stage}}
            | {"data_types": {"grad_accum_dtype": dtype}},
            stages,
        )
        for stages in (1, 2)  # A pipeline leaves its axes behind for later engines.
        for stage in (0, 1)
        for dtype in ("bf16", "fp32")
    ]
    script = Path(__file__).with_name("deepspeed_optimizers.py")
    command = [*ppc.torchrun, script, ppc.write("jobs.json", json.dumps(jobs))]
    subprocess.run(command, cwd=ppc.folder, check=True, timeout=600)
    names = json.loads((ppc.folder / "optimizers.json").read_text())
    assert "refused" in names and "BF16_Optimizer" in names
    model = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 64}
    words = ("--hf-config", ppc.write("config.json", json.dumps(model)), "--seq-len", 8)
    for (config, stages), name in zip(jobs, names, strict=True):
        report = import_config(
            ppc, config, *words, "--nodes", 1, "--devices", 4 * stages, "--stages", stages
        )
        assert report["ok"] == (name != "refused")
        if not report["ok"]:
            continue
        cost = json.loads((ppc.folder / "m.json").read_text())["layers"][1]["cost"]
        sums = 4 if config["data_types"]["grad_accum_dtype"] == "fp32" else 2
        sizes = {"BF16_Optimizer": 4 + sums + 12 / 4, "DeepSpeedZeroOptimizer": 4 + 16 / 4}
        assert int(cost["parameter_bytes"]) == sizes.get(name, 4 + 16) * (12 * 64 + 13) * 64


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
