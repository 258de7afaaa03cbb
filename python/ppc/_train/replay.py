"""Lets a recomputed layer run again on the state of its first run, and leave no trace."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ppc._base.layers import Layer
from ppc._base.spreading import GATHERED
from ppc._state.containers import ITERATORS, MEMOIZED, MOST_MEMBERS, Container, copy_iterator
from ppc._state.objects import ABSENT, COLLECTIONS, Contents, differences, map_tensors
from ppc._state.reach import find_shared_state, find_state

# A smaller tensor is copied for each microbatch. A larger one, or a parameter, only when written.
_LARGE_BYTES = 1 << 20
_MOST_COPIES = 64  # A longer collection is a log, whose entries stay as they are.
_TRIAL_RUNS = 2
_LEAVES = (str, bytes, int, float, bool, type(None), torch.Tensor)


@dataclass
class _State:
    contents: dict[Container, Contents] = field(default_factory=dict)
    lengths: dict[Container, int] = field(default_factory=dict)  # of lists too long to copy

    def replace(self, copies: dict[int, torch.Tensor]) -> None:
        for container, key, value in self.entries() if copies else ():
            self.contents[container][key] = map_tensors(
                value, lambda each: copies.get(id(each), each)
            )

    def entries(self) -> list[tuple[Container, Any, Any]]:
        """Those that may hold tensors."""
        return [
            (container, key, value)
            for container, contents in self.contents.items()
            for key, value in contents.items()
            if issubclass(type(value), (torch.Tensor, tuple)) and container.holds_values
        ]


class Replayer:
    """Covers attributes, helper objects, generators, and the globals and closures that the layer's
    code names. The executor covers PyTorch's own generators."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._modules = layer.modules()
        self._saved: dict[int, _State] = {}
        self._shared: dict[Container, Contents] = {}  # as last seen
        self._changed: list[Container] = []
        self._runs = 0

    @contextmanager
    def first_run(self, microbatch: int) -> Iterator[None]:
        before = self._read()
        copies: dict[int, torch.Tensor] = {}
        watched: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for container, _, value in before.entries():
            map_tensors(value, functools.partial(_note, copies, watched, _is_log(container)))
        yield
        self._runs += 1
        before.replace(copies)
        self._saved[microbatch] = before
        written = {key: old for key, (now, old) in watched.items() if not _is_equal(now, old)}
        # The microbatches that still wait for their replay saw the old values too.
        for state in self._saved.values() if written else ():
            state.replace({key: _copy_on_write(old) for key, old in written.items()})

    @contextmanager
    def replay(self, microbatch: int) -> Iterator[None]:
        saved = self._saved.pop(microbatch)
        present = {container: container.read() for container in saved.contents}
        tails = {
            container: container.holder[length:] for container, length in saved.lengths.items()
        }
        try:
            _install(saved.contents)
            for container, length in saved.lengths.items():
                del container.holder[length:]
            yield
        finally:
            _install(present)
            for container, length in saved.lengths.items():
                container.holder[length:] = tails[container]

    def _read_shared(self) -> dict[Container, Contents]:
        """Of the containers that only installed packages name, it keeps those a trial changed."""
        shared = {container: _contents(container) for container in self._shared}
        changes = {
            container: differences(self._shared[container], each)
            for container, each in shared.items()
        }
        if self._runs <= _TRIAL_RUNS:
            self._changed += [container for container in shared if changes[container]]
        elif not any(_has_new_parts(*each) for each in changes.items()):
            return shared
        found = find_shared_state(self._layer, installed=self._runs < _TRIAL_RUNS)
        keyed = {
            (id(each.holder), frozenset(each.keys or ())): each for each in found + self._changed
        }
        return {p: _contents(p) for p in keyed.values() if not isinstance(p.holder, MEMOIZED)}

    def _read(self) -> _State:
        shared = self._shared = self._read_shared()
        state = _State()
        own = {container: _contents(container) for container in find_state(self._modules)}
        for container, contents in (own | shared).items():
            if _is_long(container):
                state.lengths[container] = len(container.holder)
            else:
                state.contents[container] = {
                    key: copy_iterator(each) if type(each) in ITERATORS else each
                    for key, each in contents.items()
                }
        return state


def _note(
    copies: dict[int, torch.Tensor],
    watched: dict[int, tuple[torch.Tensor, torch.Tensor]],
    logged: bool,
    tensor: torch.Tensor,
) -> torch.Tensor:
    if tensor.grad_fn is not None:  # It would keep the previous run's graph alive.
        copies[id(tensor)] = tensor.detach()
    elif logged or id(tensor) in copies or id(tensor) in watched or not _may_change(tensor):
        pass
    elif type(tensor) is torch.Tensor and int(tensor.nbytes) <= _LARGE_BYTES:
        copies[id(tensor)] = tensor.clone()
        vars(copies[id(tensor)]).update(vars(tensor))
    else:
        watched[id(tensor)] = tensor, _copy_on_write(tensor)
    return tensor


def _copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch makes the copy when either is written, also through `.data`."""
    # The written one then moves, so not if NumPy or a file shares its memory.
    if tensor.untyped_storage().resizable():
        with suppress(RuntimeError):
            return torch._lazy_clone(tensor)
    return tensor.clone()


def _is_equal(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    address = torch._C._data_address
    return bool(address(tensor) == address(copy)) or torch.equal(tensor, copy)


def _contents(container: Container) -> Contents:
    return {} if _is_long(container) else container.read()


def _has_new_parts(container: Container, changes: Contents) -> bool:
    if container.is_opaque or _is_log(container):
        return False
    return not all(each is ABSENT or isinstance(each, _LEAVES) for each in changes.values())


def _install(state: dict[Container, Contents]) -> None:
    for container, contents in state.items():
        container.write(contents)


def _is_long(container: Container) -> bool:
    return isinstance(container.holder, list) and len(container.holder) > MOST_MEMBERS


def _is_log(container: Container) -> bool:
    return isinstance(container.holder, COLLECTIONS) and len(container.holder) > _MOST_COPIES


def _may_change(tensor: torch.Tensor) -> bool:
    if vars(tensor).get(GATHERED):
        return False
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.requires_grad or tensor.is_meta or tensor.is_inference())
