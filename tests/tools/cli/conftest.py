import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
BIN = Path(os.environ.get("PPC_BIN", ROOT / "build" / "bin"))


class Ppc:
    """Runs the built `ppc` in a scratch folder."""

    # Two ranks, on loopback alone.
    torchrun = (
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
    )

    def __init__(self, folder):
        self.folder = folder
        self.program = BIN / "ppc"

    def run(self, *words, status=0, cwd=None, timeout=120):
        done = subprocess.run(
            [self.program, *map(str, words)],
            cwd=cwd or self.folder,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert status is None or done.returncode == status, done.stdout + done.stderr
        return done

    def json(self, *words, status=0, **options):
        report = json.loads(self.run(*words, "--format", "json", status=status, **options).stdout)
        assert report["ok"] == (status == 0)
        return report

    def errors(self, *words, status=1, **options):
        diagnostics = self.json(*words, status=status, **options)["diagnostics"]
        return [each for each in diagnostics if each["severity"] == "error"]

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path


@pytest.fixture
def ppc(tmp_path):
    return Ppc(tmp_path)


@pytest.fixture
def samples():
    return ROOT / "samples"
