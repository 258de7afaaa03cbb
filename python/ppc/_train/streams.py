"""Lends Python's and NumPy's global generators to code that needs a stream of its own."""

import importlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_NUMPY: Any = importlib.import_module("numpy.random") if "numpy" in sys.modules else None


class _States:
    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = _NUMPY.get_state(legacy=False) if _NUMPY else None

    def changed(self) -> bool:
        now = _States()
        return self._python != now._python or _plain(self._numpy) != _plain(now._numpy)

    def restore(self) -> None:
        random.setstate(self._python)
        if _NUMPY:
            _NUMPY.set_state(self._numpy)


def _plain(state: Any) -> Any:
    """Arrays do not compare as a whole."""
    if isinstance(state, dict):
        return [_plain(each) for each in state.values()]
    return state.tobytes() if hasattr(state, "tobytes") else state


def _seed(seed: int) -> None:
    random.seed(seed)
    if _NUMPY:  # The last word keeps it from repeating Python's numbers.
        _NUMPY.seed([seed & 0xFFFFFFFF, seed >> 32, 1])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds those two and PyTorch's CPU generator, and puts their states back afterwards."""
    states, torch_state = _States(), torch.get_rng_state()
    try:
        _seed(seed)
        torch.default_generator.manual_seed(seed ^ (seed >> 32))  # It keeps 32 bits.
        yield
    finally:
        states.restore()
        torch.set_rng_state(torch_state)


class LayerStreams:
    """Seeds them for each run of a layer, as the executor does PyTorch's generators.

    That is too slow to do for nothing. So it is done in the first step of training and of
    evaluation, and from then on only if that kind of step has been seen to draw on this rank.
    """

    def __init__(self) -> None:
        self._draws: dict[bool, bool] = {}  # by whether the step trains
        self._training = True
        self.seeds = True  # Whether this step's layers need the two calls below.
        self._before: _States | None = None

    @contextmanager
    def step(self, training: bool) -> Iterator[None]:
        self._training = training
        self.seeds = self._draws.get(training, True)
        states = _States()
        try:
            yield
        finally:
            if self.seeds or states.changed():
                states.restore()
                self._draws[training] = self._draws.get(training, False) or not self.seeds

    def before_layer(self) -> None:
        _seed(torch.initial_seed())  # The executor has just set it.
        self._before = None if self._draws.get(self._training) else _States()

    def after_layer(self) -> None:
        if self._before is None or self._before.changed():
            self._draws[self._training] = True
            torch.rand((), device="cpu")  # The executor sees this, so the next step gets new seeds.
