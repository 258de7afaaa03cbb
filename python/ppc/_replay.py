"""Lets a recomputed layer run again on the state of its first run, and leave no trace."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ppc._layers import Layer

# A smaller buffer is copied for each microbatch, since batch norm's writes cannot be seen.
_LARGE_BYTES = 1 << 20

_State = tuple[list[dict[str, Any]], Any]


class Replayer:
    """Covers attributes, buffers and Python's `random`. The executor covers PyTorch's."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._states = [vars(module) for module in layer.modules()]
        self._saved: dict[int, _State] = {}
        self._constant: dict[torch.Tensor, int] = {}  # large buffers, with their versions

    @contextmanager
    def first_run(self, microbatch: int) -> Iterator[None]:
        versions = {each: each._version for each in self._layer.buffers()}
        copies = {
            each: each.clone()
            for each, version in versions.items()
            if self._constant.get(each) != version
        }
        states = [_copy_of(state, copies) for state in self._states]
        self._saved[microbatch] = states, random.getstate()
        yield
        self._constant = {
            each: version
            for each, version in versions.items()
            if each._version == version and each.numel() * each.element_size() > _LARGE_BYTES
        }

    @contextmanager
    def replay(self, microbatch: int) -> Iterator[None]:
        present = [dict(state) for state in self._states], random.getstate()
        self._install(self._saved.pop(microbatch))
        try:
            yield
        finally:
            for state in self._states:
                state.clear()
            self._install(present)

    def _install(self, saved: _State) -> None:
        for state, values in zip(self._states, saved[0], strict=True):
            state.update(values)
        random.setstate(saved[1])


def _copy_of(state: dict[str, Any], copies: dict[torch.Tensor, torch.Tensor]) -> dict[str, Any]:
    # A result of the previous run would keep that run's graph alive.
    kept = {
        name: value
        for name, value in state.items()
        if not (isinstance(value, torch.Tensor) and value.grad_fn is not None)
    }
    if type(state["_buffers"]) is dict:  # TorchScript keeps its own.
        kept["_buffers"] = {name: copies.get(b, b) for name, b in state["_buffers"].items()}
    return kept
