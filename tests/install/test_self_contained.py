"""The wheel of `tools/dev wheel` works in an empty environment, with its build out of reach."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from installing import (
    ROOT,
    TRAINER,
    borrow_packages,
    libraries_of,
    make_environment,
    run,
    site_packages,
)

# Covers each folder before `--` with an empty one, and then starts the command.
HIDE = 'while [ "$1" != -- ]; do mount -t tmpfs none "$1" || exit; shift; done; shift; exec "$@"'
C_LIBRARY = {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(ROOT / "tools/dev", "wheel", folder, cwd=folder, PPC_BUILD_DIR="")
    return next(folder.glob("*.whl"))


@pytest.fixture
def user(tmp_path, wheel):
    make_environment(tmp_path)
    pip = sys.executable, "-m", "pip", "--python", "venv/bin/python"
    run(*pip, "install", "--no-index", wheel, cwd=tmp_path)
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    shutil.copy(TRAINER, tmp_path)
    return tmp_path


def alone(folder, line, check=True):
    hidden = [ROOT, *Path(os.environ["PPC_CACHE"]).glob("wheel-*")]
    command = "env", "-i", f"PATH={folder}/venv/bin:/usr/bin:/bin", f"HOME={folder}", *line.split()
    unshare = "unshare", "--map-root-user", "--mount", "sh", "-c", HIDE, "hide"
    return run(*unshare, *hidden, "--", *command, cwd=folder, check=check)


def test_it_is_small_and_for_any_python(wheel):
    assert wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    assert wheel.stat().st_size < 40e6
    names = zipfile.ZipFile(wheel).namelist()
    licences = {name.split("/")[2] for name in names if "dist-info/licenses/" in name}
    assert licences >= {"libprotobuf", "libz3", "fmt", "cli11", "nlohmann_json"}


def test_it_takes_only_the_runtimes_of_c_and_cxx_from_the_system(user):
    for file in ("bin/ppc", "lib/libppc_core.so"):
        found = libraries_of(site_packages(user) / "ppc" / file)
        outside = {name for name, path in found.items() if user.resolve() not in path.parents}
        assert outside <= C_LIBRARY | {"libstdc++.so.6", "libgcc_s.so.1"}
        assert {name.partition("-")[0] for name in found.keys() - outside} == {"libz3", "libfmt"}


def test_the_commands(user):
    assert "No module named" in alone(user, "python -m torch", check=False).stderr
    fault = alone(user, "ppc compile samples/failures/short-last-batch.txtpb", check=False)
    assert fault.returncode == 1 and "first at step 196" in fault.stderr
    alone(user, "ppc compile samples/gpt/gpt.txtpb -o plan.pb")
    assert json.loads(alone(user, "ppc verify plan.pb --format json").stdout)["ok"]
    alone(user, "ppc export plan.pb --to html -o page.html")
    hang = alone(user, "ppc verify samples/schedules/hangs-on-nccl.csv", check=False)
    assert hang.returncode == 1 and "error[deadlock]" in hang.stderr
    config = min(user.glob("samples/tune/llama*.json")).relative_to(user)
    cluster = "--nodes 128 --devices-per-node 8 --device h100 --global-batch 512 --seq-len 4096"
    alone(user, f"ppc tune --hf-config {config} {cluster} -o best.txtpb")
    alone(user, "ppc compile best.txtpb")


def test_what_is_missing_is_named(user):
    assert "needs PyTorch 2.11 or newer" in alone(user, "python trainer.py", check=False).stderr
    refusal = alone(user, "ppc run plan.pb", check=False)
    assert refusal.returncode == 2 and "needs the executor" in refusal.stderr


def test_with_pytorch_it_captures_and_proves(user):
    borrow_packages(user)
    assert Path(alone(user, "python trainer.py").stdout.strip()).is_relative_to(user)
    alone(user, "ppc compile model.pb")
    assert "needs the executor" in alone(user, "python trainer.py train", check=False).stderr


def test_with_pytorch_it_dry_runs(user):
    borrow_packages(user)
    launch = "python -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    job = f"ppc dry-run --device h100 -- {launch} samples/dry-run/mask_dtype.py"
    result = alone(user, job, check=False)
    assert result.returncode == 1 and "error[dtype-mismatch]" in result.stderr
