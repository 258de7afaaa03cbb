"""These tests run on the CPU, also on a machine that has GPUs, and on seeded data."""

import os

import pytest
from seeding import seed

os.environ["CUDA_VISIBLE_DEVICES"] = ""
seed("data that modules draw on import")


@pytest.fixture(autouse=True)
def seeded(request):
    seed(request.node.name)
