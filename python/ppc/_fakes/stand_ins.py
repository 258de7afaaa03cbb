"""Runs a layer on other tensors than its own, and leaves it exactly as it was."""

import itertools
import operator
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ppc._fakes.conversions import keeping_symbols
from ppc._fakes.isolation import guarding_data
from ppc._state import generators
from ppc._state.assignments import Assignments
from ppc._state.containers import ANY_KEY, ITERATORS, Container, Slot, copy_iterator
from ppc._state.objects import (
    ABSENT,
    Contents,
    differences,
    holds_resource,
    is_identical,
    map_tensors,
    members,
)
from ppc._state.unsettled import UnsettledFloat, UnsettledInt

MADE_UP = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool, UnsettledInt, UnsettledFloat)
_FAKES_OWN = {"fake_device", "fake_mode", "constant", "real_tensor", "pytype", "dispatch_keys"}


@dataclass(frozen=True)
class Store:
    """What a run of a layer left in one container."""

    container: Container
    written: Contents
    before: Contents = field(default_factory=dict)  # of the same entries
    unchanged: frozenset[Any] = frozenset()  # the keys that were given the value which they had


@dataclass
class StandIns:
    by_original: dict[int, torch.Tensor] = field(default_factory=dict)  # by id
    originals: list[torch.Tensor] = field(default_factory=list)  # in the same order
    stores: list[Store] = field(default_factory=list)  # filled at the end

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(self.by_original.values())

    @property
    def parameters(self) -> list[torch.Tensor]:
        pairs = zip(self.originals, self.tensors, strict=True)
        return [made for original, made in pairs if isinstance(original, torch.nn.Parameter)]

    @property
    def drew(self) -> bool:
        """From a generator of Python or NumPy, whose arrays do not compare as a whole."""
        return any(
            pickle.dumps(each.written) != pickle.dumps(each.before)
            for each in self.stores
            if issubclass(type(each.container.holder), generators.KINDS[1:])
        )

    @property
    def slots(self) -> frozenset[Slot]:
        stores = (each for each in self.stores if not each.container.is_opaque)
        return frozenset(each.container.slot(key) for each in stores for key in each.written)


class _Cursor:
    """Stands in for an iterator. Its one entry, under the key None, is how far it has moved."""

    def __init__(self, container: Container, start: int) -> None:
        self.container = container
        self.copy = copy_iterator(container.holder)
        deque(itertools.islice(self.copy, abs(start)), maxlen=0)
        self._start = self._position()

    @property
    def moved(self) -> bool:
        return self._position() != self._start

    def _position(self) -> tuple[str, int]:
        return repr(self.copy), operator.length_hint(self.copy)


def attributes_of(tensor: torch.Tensor) -> Contents:
    """Those that the user's code set."""
    return {
        name: value
        for name, value in vars(tensor).items()
        if name.lstrip("_") not in _FAKES_OWN and "_memo" not in name and name != "_is_param"
    }


@contextmanager
def standing_in(
    containers: Sequence[Container],
    make: Callable[[torch.Tensor], torch.Tensor],
    planted: Sequence[Store] = (),
    watch: bool = False,
) -> Iterator[StandIns]:
    """What the layer stores in its own containers meanwhile is dropped, as are results elsewhere.

    Other changes elsewhere stay, since another thread or an import may have made them, unless a run
    on these containers with `watch` saw the layer assign there. Such a run is slower, and its
    stores include assignments of the value that was there.
    """
    with keeping_symbols():
        yield from _standing_in(containers, make, planted, watch)


def _standing_in(
    containers: Sequence[Container],
    make: Callable[[torch.Tensor], torch.Tensor],
    planted: Sequence[Store],
    watch: bool,
) -> Iterator[StandIns]:
    result, assignments = StandIns(), Assignments()
    additions: dict[int, Contents] = {}
    for store in planted:
        additions.setdefault(id(store.container.holder), {}).update(store.written)

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in result.by_original:
            made = make(tensor).requires_grad_(tensor.requires_grad)
            if made is not tensor and type(tensor) in (torch.Tensor, torch.nn.Parameter):
                given = vars(tensor) | additions.get(id(tensor), {})
                vars(made).update({key: each for key, each in given.items() if each is not ABSENT})
            result.by_original[id(tensor)] = made
            result.originals.append(tensor)
        return result.by_original[id(tensor)]

    # Most are dicts that the layer can reach but leaves alone, so those get little attention.
    has_cursors = any(type(container.holder) in ITERATORS for container in containers)
    far: list[Container] = []
    near: list[Container] = []
    for container in containers:
        is_far = container.is_far_dict and not (has_cursors or container.identity in additions)
        (far if is_far else near).append(container)
    copies = [container.holder.copy() for container in far]
    cursors = {
        id(container.holder): _Cursor(
            container, additions.get(id(container.holder), {}).get(None, 0)
        )
        for container in near
        if type(container.holder) in ITERATORS
    }
    originals = {
        container: container.read() for container in near if id(container.holder) not in cursors
    }
    for container, contents in originals.items() if cursors else ():
        for key, each in contents.items():
            if id(each) in cursors and not container.is_opaque:
                additions.setdefault(id(container.holder), {}).setdefault(
                    key, cursors[id(each)].copy
                )
    prepared = dict(originals)
    try:
        for container, contents in originals.items():
            changes = additions.get(id(container.holder), {})
            if container.own and container.holds_values:
                replaced = {key: map_tensors(each, stand_in) for key, each in contents.items()}
                changes = differences(contents, replaced) | changes
            if changes:
                container.update(changes)
                prepared[container] = container.read()
        with guarding_data(), assignments.watching() if watch else nullcontext():
            yield result
    finally:
        result.stores += [
            Store(x.container, {None: 1}, {None: 0}) for x in cursors.values() if x.moved
        ]
        for container, copy in zip(far, copies, strict=True):
            if assignments.may_be_in(container) or not is_identical(container.holder, copy):
                originals[container] = prepared[container] = copy
        originals = {each: originals[each] for each in containers if each in originals}
        for container, original in originals.items():
            double = result.by_original.get(id(container.holder))
            before = prepared[container]
            if double is None:
                contents = container.read()
            else:
                before, contents = attributes_of(container.holder), attributes_of(double)
            written = differences(before, contents)
            assigned = assignments.keys_in(container, double)
            container.assigned |= assigned
            _undo(
                container,
                original,
                written,
                whole=container.own or id(container.holder) in additions,
            )
            unchanged = frozenset(assigned & contents.keys() - written.keys())
            written |= {key: contents[key] for key in unchanged}
            if written:
                was = {key: original.get(key, ABSENT) for key in written}
                result.stores.append(Store(container, written, was, unchanged))


def _undo(container: Container, original: Contents, written: Contents, whole: bool) -> None:
    if any(isinstance(each, MADE_UP) for each in members(written.values())):
        container.takes_results = True
    if whole or container.takes_results:
        container.write(original)
        return

    def is_layers(key: Any) -> bool:
        return bool(container.assigned & {key, ANY_KEY}) and not holds_resource(written[key])

    if keys := list(filter(is_layers, written)):
        container.update({key: original.get(key, ABSENT) for key in keys})
