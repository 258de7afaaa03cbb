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

from ppc._fakes.isolation import guarding_data
from ppc._state import generators
from ppc._state.assignments import Assignments
from ppc._state.containers import ANY_KEY, ITERATORS, Place, Slot, copy_iterator
from ppc._state.objects import ABSENT, Contents, differences, holds_resource, map_tensors, members
from ppc._state.unsettled import UnsettledFloat, UnsettledInt

MADE_UP = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool, UnsettledInt, UnsettledFloat)
_FAKES_OWN = {"fake_device", "fake_mode", "constant", "real_tensor", "pytype", "dispatch_keys"}


@dataclass(frozen=True)
class Store:
    """What a run of a layer left in one place."""

    place: Place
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
    def drew(self) -> bool:
        """From a generator of Python or NumPy, whose arrays do not compare as a whole."""
        return any(
            pickle.dumps(each.written) != pickle.dumps(each.before)
            for each in self.stores
            if issubclass(type(each.place.holder), generators.KINDS[1:])
        )

    @property
    def slots(self) -> frozenset[Slot]:
        stores = (each for each in self.stores if not each.place.is_opaque)
        return frozenset(each.place.slot(key) for each in stores for key in each.written)


class _Cursor:
    """Stands in for an iterator. Its one entry, under the key None, is how far it has moved."""

    def __init__(self, place: Place, start: int) -> None:
        self.place = place
        self.copy = copy_iterator(place.holder)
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
    places: Sequence[Place],
    make: Callable[[torch.Tensor], torch.Tensor],
    planted: Sequence[Store] = (),
    watch: bool = False,
) -> Iterator[StandIns]:
    """Whatever the layer stores in its own places meanwhile is dropped, as are results elsewhere.

    Other changes elsewhere stay, since another thread or an import may have made them, unless a run
    on these places with `watch` saw the layer assign there. Such a run is slower, and its stores
    include assignments of the value that was there.
    """
    result, assignments = StandIns(), Assignments()
    additions: dict[int, Contents] = {}
    for store in planted:
        additions.setdefault(id(store.place.holder), {}).update(store.written)

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in result.by_original:
            made = make(tensor).requires_grad_(tensor.requires_grad)
            if made is not tensor and type(tensor) in (torch.Tensor, torch.nn.Parameter):
                given = vars(tensor) | additions.get(id(tensor), {})
                vars(made).update({key: each for key, each in given.items() if each is not ABSENT})
            result.by_original[id(tensor)] = made
            result.originals.append(tensor)
        return result.by_original[id(tensor)]

    cursors = {
        id(place.holder): _Cursor(place, additions.get(id(place.holder), {}).get(None, 0))
        for place in places
        if type(place.holder) in ITERATORS
    }
    originals = {place: place.read() for place in places if id(place.holder) not in cursors}
    for place, contents in originals.items() if cursors else ():
        for key, each in contents.items():
            if id(each) in cursors and not place.is_opaque:
                additions.setdefault(id(place.holder), {}).setdefault(key, cursors[id(each)].copy)
    prepared = dict(originals)
    try:
        for place, contents in originals.items():
            changes = additions.get(id(place.holder), {})
            if place.own and place.holds_values:
                replaced = {key: map_tensors(each, stand_in) for key, each in contents.items()}
                changes = differences(contents, replaced) | changes
            if changes:
                place.update(changes)
                prepared[place] = place.read()
        with guarding_data(), assignments.watching() if watch else nullcontext():
            yield result
    finally:
        result.stores += [Store(x.place, {None: 1}, {None: 0}) for x in cursors.values() if x.moved]
        for place, original in originals.items():
            double = result.by_original.get(id(place.holder))
            before = prepared[place]
            if double is None:
                contents = place.read()
            else:
                before, contents = attributes_of(place.holder), attributes_of(double)
            written = differences(before, contents)
            assigned = assignments.keys_in(place, double)
            place.assigned |= assigned
            _undo(place, original, written, whole=place.own or id(place.holder) in additions)
            unchanged = frozenset(assigned & contents.keys() - written.keys())
            written |= {key: contents[key] for key in unchanged}
            if written:
                was = {key: original.get(key, ABSENT) for key in written}
                result.stores.append(Store(place, written, was, unchanged))


def _undo(place: Place, original: Contents, written: Contents, whole: bool) -> None:
    if any(isinstance(each, MADE_UP) for each in members(written.values())):
        place.takes_results = True
    if whole or place.takes_results:
        place.write(original)
        return

    def is_layers(key: Any) -> bool:
        return bool(place.assigned & {key, ANY_KEY}) and not holds_resource(written[key])

    if keys := list(filter(is_layers, written)):
        place.update({key: original.get(key, ABSENT) for key in keys})
