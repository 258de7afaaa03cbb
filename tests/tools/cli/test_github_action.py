"""The action's steps, as a runner would start them, with a wheel that holds the built command."""

import http.server
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
COMMAND = Path(os.environ["PPC_BIN"]) / "ppc"
VERSION = subprocess.check_output([COMMAND, "--version"], text=True).split()[1]
RELEASED = f"ppc_pipeline-{VERSION}-py3-none-manylinux_2_28_x86_64.whl"


@pytest.fixture
def runner(tmp_path):
    with zipfile.ZipFile(tmp_path / f"ppc_pipeline-{VERSION}-py3-none-any.whl", "w") as wheel:
        wheel.write(COMMAND, "ppc/bin/ppc")
        about = f"ppc_pipeline-{VERSION}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: ppc-pipeline\nVersion: {VERSION}\n"
        wheel.writestr(f"{about}/METADATA", metadata)
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")
    for folder in ("failures", "gpt", "schedules"):
        shutil.copytree(ROOT / "samples" / folder, tmp_path / folder)
    return tmp_path


def step(runner, name, **variables):
    files = {f"GITHUB_{each}": str(runner / each) for each in ("OUTPUT", "PATH")}
    variables |= {"RUNNER_TEMP": str(runner / "temp"), "no_proxy": "127.0.0.1", **files}
    return subprocess.run(
        [sys.executable, ROOT / "tools" / "github_action.py", name],
        cwd=runner,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )


def action(runner, **inputs):
    assert step(runner, "find", INPUT_WHEEL="*.whl").returncode == 0
    return step(runner, "check", **{f"INPUT_{x.upper()}": each for x, each in inputs.items()})


def test_sound_files_pass_and_the_command_is_on_the_path(runner):
    (runner / "gpt/gpt.txtpb").rename(runner / "-my [1] $(model).txtpb")
    result = action(
        runner, compile="\n-my [1] $(model).txtpb\r\nfailures/*.fixed.txtpb", verify="*/1f1b.csv"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert (Path((runner / "PATH").read_text().strip()) / "ppc").resolve().is_file()


def test_every_fault_is_annotated_and_fails_the_step(runner):
    models = "failures/short-last-batch.txtpb\ngpt/gpt.txtpb"
    result = action(runner, compile=models, verify="schedules/hangs-on-nccl.csv")
    assert result.returncode == 1
    assert "::error file=failures/short-last-batch.txtpb,line=13" in result.stdout
    assert "::error file=schedules/hangs-on-nccl.csv" in result.stdout


@pytest.mark.parametrize(("ranks", "status"), [("2", 0), ("3", 1)])
def test_a_model_is_held_to_the_world_size(runner, ranks, status):
    assert action(runner, compile="gpt/gpt.txtpb", world_size=ranks).returncode == status


def test_a_pattern_that_matches_nothing_fails(runner):
    result = action(runner, verify="plans/*.pb")
    assert result.returncode == 2 and "plans/*.pb, which matches no file" in result.stdout


class Releases(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        is_there = self.path == f"/public/ppc/releases/download/v{VERSION}/{RELEASED}"
        self.send_response(200 if is_there else 503 if "/down/" in self.path else 404)
        self.end_headers()
        self.wfile.write(b"a wheel")


@pytest.mark.parametrize(
    ("repository", "ref", "builds"),
    [
        ("public", f"v{VERSION}", False),
        ("private", f"v{VERSION}", True),
        ("down", f"v{VERSION}", True),
        ("public", "main", True),
    ],
)
def test_only_a_released_version_is_downloaded(runner, repository, ref, builds):
    with http.server.HTTPServer(("127.0.0.1", 0), Releases) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        where = {"ACTION_REPOSITORY": f"{repository}/ppc", "ACTION_REF": ref}
        address = f"http://127.0.0.1:{server.server_port}"
        result = step(runner, "find", GITHUB_SERVER_URL=address, **where)
        server.shutdown()
    assert result.returncode == 0, result.stderr
    if builds:
        assert "key=ppc-wheel-" in (runner / "OUTPUT").read_text()
    else:
        assert (runner / "temp/ppc-action/wheels" / RELEASED).read_bytes() == b"a wheel"
        assert not (runner / "OUTPUT").exists()
