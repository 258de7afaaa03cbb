"""Runs a layer on other tensors than its own, and leaves it exactly as it was."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ppc._layers import Layer
from ppc._places import Contents, Place, differences, members

_MADE_UP = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Store:
    """What a run of a layer left in one place."""

    place: Place
    contents: Contents
    written: Contents  # the part that is new


@dataclass
class StandIns:
    by_original: dict[int, torch.Tensor] = field(default_factory=dict)  # by id
    stores: list[Store] = field(default_factory=list)  # of fake values; filled at the end

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(self.by_original.values())


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A container with no tensor is not copied, since other modules may share it."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) not in (list, tuple, dict):
        return value
    before = value if type(value) is dict else dict(enumerate(value))
    after = {key: map_tensors(member, change) for key, member in before.items()}
    if not differences(before, after):
        return value
    return after if type(value) is dict else type(value)(after.values())


@contextmanager
def standing_in(
    layer: Layer,
    places: Sequence[Place],
    make: Callable[[torch.Tensor], torch.Tensor],
    planted: Sequence[Store] = (),
) -> Iterator[StandIns]:
    """Whatever the layer stores in its modules meanwhile is dropped, as are fake values elsewhere.

    Other changes elsewhere stay: another thread may have made them.
    """
    result = StandIns()

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in result.by_original:
            result.by_original[id(tensor)] = make(tensor).requires_grad_(tensor.requires_grad)
        return result.by_original[id(tensor)]

    originals = [(place, place.read()) for place in places]
    prepared = dict(originals)
    states = {id(vars(module)) for module in layer.modules()}
    stores = {id(each.place.holder): each for each in planted}
    try:
        for place, original in originals:
            if id(place.holder) in states:
                prepared[place] = {key: map_tensors(v, stand_in) for key, v in original.items()}
            elif id(place.holder) in stores:
                prepared[place] = stores[id(place.holder)].contents
            else:
                continue
            place.write(prepared[place])
        yield result
    finally:
        for place, original in originals:
            contents = place.read()
            written = differences(prepared[place], contents)
            has_fakes = any(isinstance(each, _MADE_UP) for each in members(written.values()))
            if has_fakes:
                result.stores.append(Store(place, contents, written))
            changed = len(contents) != len(original) or differences(original, contents)
            if changed and (has_fakes or place.own or id(place.holder) in stores):
                place.write(original)
