"""CUDA graphs. A capture makes no call; each replay makes the calls and waits that it held."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from _ppc_dry import facts, progress
from _ppc_dry.hollow import blocks, mode, places
from _ppc_dry.hollow.native import native
from _ppc_dry.hollow.values import HOLLOW, Value

_pools = itertools.count(1)


def likeness(arguments: Any) -> Any:
    """Tensors of the same types, which hold no device memory."""

    def imitate(tensor: torch.Tensor) -> torch.Tensor:
        copy = native.empty(tensor.shape, dtype=tensor.dtype)
        blocks.attach(blocks.storage_of(copy), places.UNPLACED, Value(HOLLOW, stand_in=True))
        return copy

    with mode.turned_off():
        return tree_map_only(torch.Tensor, imitate, arguments)


class Graph:
    capturing: "Graph | None" = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._actions: list[Callable[[], Any]] = []
        self._results: dict[int, Any] = {}
        self._pool = new_pool()

    def hold(self, post: Callable[[], Any]) -> Callable[[], Any]:
        """`post` gives a Work at each replay. Returns what to do where the capture waits for it."""
        index = len(self._actions)
        self._actions.append(post)
        return functools.partial(self._hold_wait, index)

    def _hold_wait(self, index: int) -> Any:
        if Graph.capturing is self:
            self._actions.append(lambda: self._results[index] and self._results[index].wait())
        return contextlib.nullcontext()

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        facts.assume(
            "nothing depends on the values that a CUDA graph computes: a replay repeats only its "
            "calls, and the memory that its pool keeps is not counted"
        )
        Graph.capturing, progress.is_capturing = self, True

    def capture_end(self) -> None:
        Graph.capturing, progress.is_capturing = None, False

    def replay(self) -> None:
        for index, action in enumerate(self._actions):
            self._results[index] = action()

    def reset(self) -> None:
        self._actions.clear()

    def pool(self) -> tuple[int, int]:
        return self._pool

    def _ignore(self, *args: Any) -> None:
        pass

    instantiate = register_generator_state = enable_debug_mode = debug_dump = _ignore


def new_pool() -> tuple[int, int]:
    return 0, next(_pools)
