"""What the tests of each way to install share. `tools/dev test-install` runs them."""

import os
import site
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TRAINER = Path(__file__).with_name("trainer.py")


def run(*command, cwd, check=True, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", **variables)
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=3600
    )
    assert not check or result.returncode == 0, (result.stdout + result.stderr)[-6000:]
    return result


def site_packages(folder):
    return next(folder.glob("venv/lib/python*/site-packages"))


def make_environment(folder):
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)


def borrow_packages(folder):
    """PyTorch and pip, from the Python that runs the tests."""
    (site_packages(folder) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))


def libraries_of(file):
    """Where the loader finds each library that a program needs, by name."""
    lines = run("ldd", file, cwd=file.parent).stdout.splitlines()
    pairs = (line.split(" (0x")[0].split(" => ") for line in lines if " => " in line)
    return {name.strip(): Path(path).resolve() for name, path in pairs}
