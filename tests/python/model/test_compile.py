"""The settings of compile, and the files that models and plans are saved in."""

import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import ppc
import pytest
from capture.test_capture import asserts_eight
from capturing import JOB, X, Y, capture, error_of, linear

PPC = shutil.which("ppc", path=Path(ppc.__file__).parent / "bin")


@pytest.fixture(scope="module")
def model():
    return capture(*(linear() for _ in range(4)))


@pytest.mark.parametrize("suffix", ["pb", "txtpb", "json"])
def test_a_saved_model_gives_the_command_the_same_plan(tmp_path, model, suffix):
    plan = ppc.compile(model, **JOB, schedule="zb_v", recompute=[1, "2"])
    model.save(tmp_path / f"model.{suffix}")
    subprocess.run([PPC, "compile", f"model.{suffix}"], cwd=tmp_path, check=True, timeout=60)
    assert ppc.load_plan(tmp_path / "plan.pb").digest == plan.digest
    plan.save(tmp_path / f"own.{suffix}")
    assert ppc.load_plan(tmp_path / f"own.{suffix}").digest == plan.digest


def test_a_model_saved_without_settings_has_its_saved_tensors_scaled(tmp_path):
    model = capture(linear(), linear(), example=(X[:2], Y[:2]))
    with pytest.warns(UserWarning, match="has no cluster"):
        model.save(tmp_path / "model.pb")
    sizes = ["--nodes=1", "--devices=2", "--stages=2", "--micro-batch=8", "--accumulation=4"]
    for command in (
        ["import", "--model", "model.pb", *sizes, "-o", "job.pb"],
        ["compile", "job.pb"],
    ):
        subprocess.run([PPC, *command], cwd=tmp_path, check=True, timeout=60)
    plan = ppc.load_plan(tmp_path / "plan.pb")
    for layer, cost in zip(plan._declared["layers"], model.costs(8), strict=True):
        assert int(layer["cost"]["activation_bytes"]) == pytest.approx(cost.activation_bytes, 0.01)
        assert int(layer["cost"]["parameter_bytes"]) == cost.parameter_bytes
        assert "memory" not in layer["cost"]  # Transient bytes do not scale with the rows.


def test_the_command_finds_the_short_batch_in_a_saved_model(tmp_path):
    capture(linear(), asserts_eight).save(tmp_path / "model.pb", **JOB, samples=100)
    command = [PPC, "compile", "model.pb", "--format", "json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=60)
    assert result.returncode == 1
    assert json.loads(result.stdout)["diagnostics"][0]["witness"]["b"] == 4


def test_a_plan_that_was_edited_is_refused(tmp_path, model):
    path = tmp_path / "plan.txtpb"
    ppc.compile(model, **JOB).save(path)
    path.write_text(path.read_text().replace("kind: BACKWARD", "kind: FORWARD", 1))
    assert error_of(ppc.load_plan, path).code == "bad-dataflow"
    assert error_of(ppc.load_plan, tmp_path / "absent.pb").code == "bad-input"


def test_the_cluster_comes_from_the_launcher_or_the_arguments(model, monkeypatch):
    assert "never guessed" in str(error_of(ppc.compile, model, pipeline=2, micro=4))
    assert ppc.compile(model, nodes=2, devices_per_node=4, pipeline=2, global_batch=32).micro == 8
    launch = {"RANK": "0", "WORLD_SIZE": "6", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    monkeypatch.setattr(os, "environ", launch)
    assert ppc.compile(model, pipeline=2, micro=4).data == 3


@pytest.mark.parametrize(
    ("settings", "code", "text"),
    [
        ({"schedule": "zbv"}, "bad-input", "zb_v"),
        ({"acumulation": 2}, "bad-input", "did you mean `accumulation`"),
        ({"micro": 0}, "bad-input", "micro is 0"),
        ({"micro": "4"}, "bad-input", "whole number"),
        ({"last_batch": "cut"}, "bad-input", "keep"),
        ({"recompute": [9]}, "bad-input", "no layer `9`"),
        ({"nodes": 3}, "bad-input", "world of 2"),
        ({"world_size": 3}, "world-size-mismatch", "3"),
        ({"global_batch": 33}, "batch-mismatch", "33"),
        ({"layers_per_stage": [1, 1]}, "bad-partition", "covers 2"),
    ],
)
def test_bad_settings(model, settings, code, text):
    error = error_of(ppc.compile, model, **JOB | settings)
    assert error.code == code
    assert text in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_1f1b_goes_by_its_usual_name(model):
    assert ppc.compile(model, **JOB, schedule="1F1B").schedule == "one_f_one_b"
