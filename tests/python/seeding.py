"""Makes the tests' random data the same in every run."""

import random

import torch


def seed(name):
    """Seeds by name, so that no model starts equal to one that a test seeds with a number."""
    random.seed(name)
    torch.manual_seed(random.getrandbits(63))
