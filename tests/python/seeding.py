"""Makes the tests' random data the same in every run."""

import random

import numpy as np
import torch


def seed(name):
    """Seeds by name, so that no model starts equal to one that a test seeds with a number."""
    random.seed(name)
    np.random.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(63))
