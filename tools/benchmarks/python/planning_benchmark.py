"""Measures the way from a large model's config to its proved plan, on the meta device.

    python planning_benchmark.py [MODEL...]

Each model gets a fresh process, whose imports count. They run at once, since CPU time is measured.
"""

import argparse
import os
import subprocess
import sys
import time
import types
from typing import Any
from unittest import mock

TOKENS = 4096

# The config, the parameters that it must give, and the job.
MODELS: dict[str, tuple[dict[str, Any], float, dict[str, Any]]] = {
    "llama-3-70b": (
        {
            "model_type": "llama",
            "vocab_size": 128256,
            "hidden_size": 8192,
            "intermediate_size": 28672,
            "num_hidden_layers": 80,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "max_position_embeddings": 8192,
            "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
        },
        70.6e9,
        {"world_size": 64, "pipeline": 16, "accumulation": 32},
    ),
    "deepseek-v3": (
        {
            "model_type": "deepseek_v3",
            "vocab_size": 129280,
            "hidden_size": 7168,
            "intermediate_size": 18432,
            "num_hidden_layers": 61,
            "num_attention_heads": 128,
            "num_key_value_heads": 128,
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "first_k_dense_replace": 3,
            "moe_intermediate_size": 2048,
            "n_routed_experts": 256,
            "n_shared_experts": 1,
            "num_experts_per_tok": 8,
            "n_group": 8,
            "topk_group": 4,
        },
        671e9,
        {"world_size": 64, "pipeline": 16, "accumulation": 32},
    ),
}
_OPEN = "pipeline", "tensor", "expert", "data", "zero", "micro", "accumulation", "recompute"
AUTO = "llama-3-70b-auto"
MODELS[AUTO] = (
    *MODELS["llama-3-70b"][:2],
    {"nodes": 8, "devices_per_node": 8, "global_batch": 256}
    | dict.fromkeys((*_OPEN, "schedule"), "auto"),
)

TITLES = {
    "llama-3-70b": "Llama 3 70B",
    "deepseek-v3": "DeepSeek-V3",
    AUTO: 'Llama 3 70B, with every setting `"auto"`',
}


def choose(captured: Any, job: dict[str, Any]) -> None:
    """For H100s. The second choice has the first one's captures, and so is the search alone."""
    import ppc
    import torch
    from ppc._costs import hardware

    properties = types.SimpleNamespace(name="NVIDIA H100 80GB HBM3", total_memory=int(79.2 * 2**30))
    with mock.patch.object(torch.cuda, "get_device_properties", return_value=properties):
        h100 = hardware.of_device(torch.device("cuda"))
    seconds = []
    with mock.patch.object(hardware, "of_device", return_value=h100):
        for _ in range(2):
            start = time.process_time()
            ppc.compile(captured, **job)
            seconds.append(time.process_time() - start)
    print(
        f"{seconds[0] - seconds[1]:.0f} s for {len(captured._respreading.known)} more captures, "
        f"and twice {seconds[1]:.1f} s to search and prove"
    )


def plan(name: str) -> None:
    # Imported here, since a child's peak memory starts from its parent's.
    import ppc
    import torch
    import transformers

    config, parameters, job = MODELS[name]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        )
    assert abs(model.num_parameters() / parameters - 1) < 0.001

    def loss_fn(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    y = torch.randint(config["vocab_size"], (1, TOKENS))
    x = {"input_ids": y.roll(1, 1), "attention_mask": torch.ones_like(y)}
    captured = ppc.capture(ppc.split(model, example=x), loss_fn, (x, y))
    if name == AUTO:
        choose(captured, job)
    else:
        ppc.compile(captured, micro=1, **job)


def measure(names: list[str]) -> bool:
    command = [sys.executable, __file__, "--in-this-process"]
    children = [subprocess.Popen([*command, name], stdout=subprocess.PIPE) for name in names]
    print("| Model | CPU time | Of that | Peak memory |\n|---|---|---|---|")
    failed = False
    for name, child in zip(names, children, strict=True):
        assert child.stdout is not None
        parts = child.stdout.read().decode().strip()
        _, status, usage = os.wait4(child.pid, 0)
        seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
        figures = "failed | |" if status else f"{seconds:.0f} s | {parts} | {peak / 1e9:.2f} GB"
        print(f"| {TITLES[name]} | {figures} |", flush=True)
        failed |= status != 0
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--in-this-process", choices=MODELS, help="only plan, as for a profiler")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in MODELS]:
        parser.error(f"there is no model {', '.join(unknown)}")
    if arguments.in_this_process:
        plan(arguments.in_this_process)
        return 0
    return 0 if measure(arguments.models or list(MODELS)) else 1


if __name__ == "__main__":
    sys.exit(main())
