"""Reads and sets the state of PyTorch's, Python's and NumPy's random number generators."""

import importlib
import random
import sys
from typing import Any

import torch

_NUMPY: Any = importlib.import_module("numpy.random") if "numpy" in sys.modules else None

KINDS: tuple[type, ...] = (torch.Generator, random.Random) + (
    (_NUMPY.Generator, _NUMPY.RandomState) if _NUMPY else ()
)
# Those behind the functions of `random` and `numpy.random`.
GLOBAL: list[Any] = [each.random.__self__ for each in (random, _NUMPY) if each]


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        if state is not None:
            generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
