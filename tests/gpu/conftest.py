"""These tests take the device that a script would: a GPU with NCCL, or else the CPU with Gloo."""

import json
import os
import random
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "python"))


def pytest_sessionstart():
    if os.environ.get("PPC_REQUIRE_GPU") == "1":
        import torch

        if not torch.cuda.is_available():
            pytest.exit("error: PyTorch cannot use a GPU", returncode=1)


@pytest.fixture(autouse=True)
def seeded(request):
    """The ranks' seeds are drawn from this generator."""
    random.seed(request.node.name)


@pytest.fixture
def figure():
    """Adds to the line that `tools/dev test-gpu` prints. The template has at most one field."""

    def add(template, *numbers):
        with open(os.environ.get("PPC_FIGURES", os.devnull), "a") as file:
            print(json.dumps([template, *numbers]), file=file)

    return add
