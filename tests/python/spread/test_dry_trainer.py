"""`ppc dry-run` on a trainer that uses ppc's own executor."""

import json
import re
import subprocess
import sys
from pathlib import Path

import ppc

COMMAND = Path(ppc.__file__).parents[2] / "bin" / "ppc"
SCRIPT = """
import ppc
import torch
from torch import nn

with torch.device("meta"):
    model = nn.Sequential(*(
        nn.Sequential(nn.Linear(4096, 16384), nn.GELU(), nn.Linear(16384, 4096)) for _ in range(8)
    )).bfloat16()
x = torch.randn(8192, 4096, dtype=torch.bfloat16)
pipe = ppc.parallelize(
    model, example=(x[:2], x[:2]), loss_fn=nn.functional.mse_loss, micro=2048, accumulation=4,
    pipeline=2, tensor=2, zero=3, tp_plan={"*.0": "colwise", "*.2": "rowwise"}, memory_bytes=4e9,
)
assert pipe.device.type == "cuda"
print(f"planned {max(pipe.plan.simulate().peak_bytes)}")
optimizer = torch.optim.AdamW(pipe.parameters(), fused=True)
while True:
    pipe.train_step(x, x)
    pipe.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    pipe.eval_step(x[:5], x[:5])
"""


def test_it_verifies_and_its_peak_is_that_of_the_plan(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (script := tmp_path / "train.py").write_text(SCRIPT)
    options = "--format", "json", "--device", "h100", "--steps", "2", "--timeout", "400"
    launch = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "8", script
    result = subprocess.run(
        [COMMAND, "dry-run", *options, "--", *launch], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr[-5000:]
    report, planned = json.loads(result.stdout), int(re.search(r"planned (\d+)", result.stderr)[1])
    assert (report["diagnostics"], report["steps"], report["passes"]) == ([], 2, 1)
    assert 0.9 * planned <= report["peak_bytes"] <= planned
