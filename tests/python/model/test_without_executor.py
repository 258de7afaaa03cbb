"""Only training needs the executor, and so the PyTorch that ppc was built with."""

import copy
import os
import subprocess
import sys

import ppc
import pytest
from ppc._base import core

SCRIPT = """
import sys
import ppc_launcher
ppc_launcher.TORCH_VERSION = sys.argv[1]
import ppc, torch
from torch import nn

layers = [nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 8)) for _ in range(2)]
loss_fn, example = nn.functional.mse_loss, (torch.randn(8, 8), torch.randn(8, 8))
styles = {"*.0": "colwise", "*.2": "rowwise"}
model = ppc.capture(layers, loss_fn, example=example, tp_plan=styles)
sizes = {"world_size": 8, "micro": 2, "accumulation": 2}
plan = ppc.compile(model, pipeline=2, tensor=2, zero=3, **sizes)
plan.save("plan.pb")
assert ppc.load_plan("plan.pb").digest == plan.digest and plan.simulate().step_seconds > 0
assert ppc.compile(model, pipeline="auto", world_size=2, global_batch=8).choice

for start in (
    lambda: ppc.Pipeline(plan, layers, loss_fn),
    lambda: ppc.parallelize(nn.Sequential(*layers), example, loss_fn=loss_fn),
    lambda: ppc.capture(layers, loss_fn, example=example, profile=True),
):
    try:
        start()
    except ppc.Error as error:
        print(error.diagnostics[0].message)
assert "ppc._native" not in sys.modules
"""


@pytest.mark.parametrize(
    ("built_with", "cause"),
    [("", "needs the executor"), ("2.99.0", "built against PyTorch 2.99.0, but PyTorch 2.")],
)
def test_plans_are_made_and_proved_and_training_is_refused(tmp_path, built_with, cause):
    command = [sys.executable, "-c", SCRIPT, built_with]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert [cause in line for line in result.stdout.splitlines()] == [True] * 3


@pytest.mark.parametrize("most", [2**63, 2**64 + 5, -(2**63) - 1, 2.5])
def test_a_range_is_never_wrapped_or_rounded(most):
    with pytest.raises(ppc.Error, match="is not an integer of 64 bits"):
        core.Prover().find([("b", 1, most)], ["b > 7"])


def test_a_file_name_need_not_be_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.pb")
    with pytest.raises(ppc.Error, match="No such file"):
        ppc.load_plan(path)
    path.write_bytes(b"\xff")
    with pytest.raises(ppc.Error) as caught:
        ppc.load_plan(path)
    assert "No such file" not in str(caught.value)


def test_a_checkout_without_the_library_names_the_build(tmp_path):
    script = (
        "import pathlib, ppc_launcher; ppc_launcher.compiled_folder = pathlib.Path.cwd; import ppc"
    )
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "ImportError" in result.stderr and "`tools/dev build ppc_wheel`" in result.stderr


def test_an_object_of_the_library_has_one_owner():
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(core.Prover())
