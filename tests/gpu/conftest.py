"""These tests use a GPU, as a script does that names no device. Without one they are skipped.

PPC_GPU_TESTS_ON_CPU=1 runs them on CPU tensors, to try the tests themselves.
"""

import os
import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[1] / "python"))


@pytest.fixture(autouse=True, scope="session")
def needs_a_gpu():
    if torch.cuda.device_count() == 0 and "PPC_GPU_TESTS_ON_CPU" not in os.environ:
        if os.environ.get("PPC_REQUIRE_GPU") == "1":
            pytest.fail("PyTorch sees no GPU")
        pytest.skip("needs a GPU")
