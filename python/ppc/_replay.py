"""Lets a recomputed layer run again on the state of its first run, and leave no trace."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from ppc._errors import warn
from ppc._layers import Layer
from ppc._objects import Contents, map_tensors
from ppc._places import Place, Slot, find_state

# A smaller tensor is copied for each microbatch, since not every write can be seen.
_LARGE_BYTES = 1 << 20
# A larger one, or a frozen parameter, is copied and compared in these first runs only.
_TRIAL_RUNS = 2
_MOST_COPIES = 64  # A longer collection is a log, whose entries stay as they are.

_State = dict[Place, Contents]


@dataclass(frozen=True)
class _Watched:
    """A tensor that is taken to be constant."""

    slot: Slot
    tensor: torch.Tensor
    version: int
    trial_copy: torch.Tensor | None


class Replayer:
    """Covers attributes, helper objects and generators; the executor covers PyTorch's own."""

    def __init__(self, layer: Layer) -> None:
        self._title = layer.title
        self._modules = layer.modules()
        self._saved: dict[int, _State] = {}
        self._written: set[Slot] = set()
        self._runs = 0

    @contextmanager
    def first_run(self, microbatch: int) -> Iterator[None]:
        before = {place: place.read() for place in find_state(self._modules)}
        copies: dict[int, torch.Tensor] = {}
        watched: dict[int, _Watched] = {}
        entries = [
            (place, key, value)
            for place, contents in before.items()
            if place.holds_values
            for key, value in contents.items()
            if issubclass(type(value), (torch.Tensor, tuple))
        ]
        for place, key, value in entries:
            note = functools.partial(self._note, copies, watched, place.slot(key), _is_log(place))
            map_tensors(value, note)
        yield
        self._runs += 1
        for each in watched.values():
            if (copy := self._copy_if_written(each)) is not None:
                self._written.add(each.slot)
                copies[id(each.tensor)] = copy
        for place, key, value in entries if copies else ():
            before[place][key] = map_tensors(value, lambda each: copies.get(id(each), each))
        self._saved[microbatch] = before

    @contextmanager
    def replay(self, microbatch: int) -> Iterator[None]:
        saved = self._saved.pop(microbatch)
        present = {place: place.read() for place in saved}
        try:
            _install(saved)
            yield
        finally:
            _install(present)

    def _note(
        self,
        copies: dict[int, torch.Tensor],
        watched: dict[int, _Watched],
        slot: Slot,
        logged: bool,
        tensor: torch.Tensor,
    ) -> torch.Tensor:
        if tensor.grad_fn is not None:  # It would keep the previous run's graph alive.
            copies[id(tensor)] = tensor.detach()
        elif logged or id(tensor) in copies or id(tensor) in watched or not _may_change(tensor):
            pass
        elif slot in self._written or (type(tensor) is torch.Tensor and not _is_large(tensor)):
            copies[id(tensor)] = tensor.clone()
        else:
            copy = tensor.clone() if self._runs < _TRIAL_RUNS else None
            watched[id(tensor)] = _Watched(slot, tensor, tensor._version, copy)
        return tensor

    def _copy_if_written(self, watched: _Watched) -> torch.Tensor | None:
        tensor, copy = watched.tensor, watched.trial_copy
        if copy is not None:  # A write through `.data` leaves the version alone.
            same = tensor._version == watched.version and torch.equal(tensor, copy)
            return None if same else copy
        if tensor._version == watched.version:
            return None
        warn(
            f"{self._title} wrote to `{watched.slot[1]}` for the first time, so this one "
            "microbatch is recomputed on the new value"
        )
        return tensor.clone()


def _install(state: _State) -> None:
    for place, contents in state.items():
        place.write(contents)


def _is_log(place: Place) -> bool:
    return not isinstance(place.holder, dict) and len(place.holder) > _MOST_COPIES


def _is_large(tensor: torch.Tensor) -> bool:
    return int(tensor.nbytes) > _LARGE_BYTES


def _may_change(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.requires_grad or tensor.is_meta or tensor.is_inference())
