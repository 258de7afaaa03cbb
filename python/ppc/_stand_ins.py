"""Runs a layer on other tensors than its own, and leaves it exactly as it was."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ppc._objects import Contents, differences, map_tensors, members
from ppc._places import Place

MADE_UP = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Store:
    """What a run of a layer left in one place."""

    place: Place
    written: Contents


@dataclass
class StandIns:
    by_original: dict[int, torch.Tensor] = field(default_factory=dict)  # by id
    stores: list[Store] = field(default_factory=list)  # filled at the end

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(self.by_original.values())


@contextmanager
def standing_in(
    places: Sequence[Place],
    make: Callable[[torch.Tensor], torch.Tensor],
    planted: Sequence[Store] = (),
) -> Iterator[StandIns]:
    """Whatever the layer stores in its own places meanwhile is dropped, as are results elsewhere.

    Other changes elsewhere stay: another thread or an import may have made them.
    """
    result = StandIns()

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in result.by_original:
            result.by_original[id(tensor)] = make(tensor).requires_grad_(tensor.requires_grad)
        return result.by_original[id(tensor)]

    originals = {place: place.read() for place in places}
    prepared = dict(originals)
    additions: dict[int, Contents] = {}
    for store in planted:
        additions.setdefault(id(store.place.holder), {}).update(store.written)
    try:
        for place, contents in originals.items():
            if place.own and place.holds_values:
                contents = {key: map_tensors(each, stand_in) for key, each in contents.items()}
            elif id(place.holder) not in additions:
                continue
            prepared[place] = contents | additions.get(id(place.holder), {})
            place.write(prepared[place])
        yield result
    finally:
        updated = {
            id(each)
            for each in result.tensors
            if not (each.is_inference() or each._version == 0 or id(each) in result.by_original)
        }
        for place, original in originals.items():
            contents = place.read()
            written = differences(prepared[place], contents)
            if updated and place.own:
                written |= {key: each for key, each in contents.items() if id(each) in updated}
            if written:
                result.stores.append(Store(place, written))
            if any(isinstance(each, MADE_UP) for each in members(written.values())):
                place.takes_results = True
            if place.own or place.takes_results or id(place.holder) in additions:
                place.write(original)
