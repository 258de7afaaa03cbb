"""Reads and sets the state of PyTorch's, Python's and NumPy's random number generators."""

import functools
import importlib
import itertools
import random
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_NUMPY: Any = importlib.import_module("numpy.random") if "numpy" in sys.modules else None

KINDS: tuple[type, ...] = (torch.Generator, random.Random) + (
    (_NUMPY.Generator, _NUMPY.RandomState) if _NUMPY else ()
)
# Those behind the functions of `random` and `numpy.random`.
GLOBAL: list[Any] = [each.random.__self__ for each in (random, _NUMPY) if each]
# Where in its range each draw falls, taking turns. The first luck is an ordinary seed.
LUCKS: tuple[tuple[float, ...], ...] = ((), (0,), (1,), (0, 1), (1, 0), (0.3,), (0.6,))
_STATE_WORDS = 624  # of the Mersenne Twister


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


@contextmanager
def rigged(holders: Iterable[Any], name: str, luck: int) -> Iterator[None]:
    """Meanwhile, the draws of Python's and NumPy's generators follow from `name` and `luck` alone.

    So all ranks draw the same, and no two layers do.
    """
    chosen = [each for each in holders if issubclass(type(each), KINDS[1:])]
    originals = list(map(state_of, chosen))
    try:
        for generator in chosen:
            _rig(generator, zlib.crc32(name.encode()) ^ luck, LUCKS[luck])
        yield
    finally:
        for generator, state in zip(chosen, originals, strict=True):
            set_state(generator, state)


def _rig(generator: Any, seed: int, levels: tuple[float, ...]) -> None:
    if hasattr(generator, "bit_generator"):  # Only its first draw can be chosen.
        bits = type(generator.bit_generator)
        for each in itertools.count(seed):
            if not levels or abs(_NUMPY.Generator(bits(each)).random() - levels[0]) < 0.01:
                return set_state(generator, bits(each).state)
    generator.seed(seed)
    if levels and isinstance(generator, random.Random):
        set_state(generator, (3, (*_words(seed, levels), 0), None))
    elif levels:
        set_state(generator, ("MT19937", _words(seed, levels), 0))


@functools.lru_cache(64)
def _words(seed: int, levels: tuple[float, ...]) -> tuple[int, ...]:
    """The Twister gives out these words, tempered, two to a float. Their low bits stay random."""
    noise, words = random.Random(seed), []
    for index in range(_STATE_WORDS):
        word = int(levels[index // 2 % len(levels)] * 0xFFFF) << 16 | noise.getrandbits(16)
        word ^= word >> 18
        word = tempered = word ^ (word << 15) & 0xEFC60000
        for _ in range(4):
            word = tempered ^ (word << 7) & 0x9D2C5680
        words.append(word ^ word >> 11 ^ word >> 22)
    return tuple(words)
