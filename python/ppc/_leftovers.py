"""What a layer leaves where others could find it, and what stands there when they run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ppc._isolation import make_trap
from ppc._layers import Layer
from ppc._objects import map_members, members
from ppc._origins import MICROBATCH, Origins
from ppc._places import Place, Slot
from ppc._stand_ins import MADE_UP, Store


class Kind(Enum):
    ACTIVATION = auto()  # No other layer may touch it.
    STATISTIC = auto()  # It may be logged, but must reach no other layer's output.
    TABLE = auto()  # Nor may this, unless that layer builds it too.


@dataclass(frozen=True, eq=False)
class Leftover:
    kind: Kind
    place: Place
    key: Any
    origin: str
    value: Any  # with a _Mark for each fake tensor or number
    number: float | None  # where it is a plain float

    @property
    def slot(self) -> Slot:
        return self.place.slot(self.key)


@dataclass(frozen=True)
class _Mark:
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32


def read_leftovers(
    layer: Layer,
    stores: Iterable[Store],
    has_rows: Callable[[torch.Tensor], bool],
    origins: Origins,
) -> tuple[Leftover, ...]:
    def kind_of(value: Any) -> Kind | None:
        held = [each for each in members([value]) if isinstance(each, MADE_UP)]
        tensors = [each for each in held if isinstance(each, FakeTensor)]
        varying = [each for each in tensors if MICROBATCH in origins.of(each)]
        if any(each.requires_grad for each in tensors) or any(map(has_rows, varying)):
            return Kind.ACTIVATION
        if varying or any(isinstance(each, float | torch.SymFloat) for each in (value, *held)):
            return Kind.STATISTIC
        return Kind.TABLE if tensors else None

    found = []
    for store in stores:
        for key, value in store.written.items():
            if kind := kind_of(value):
                name = key if isinstance(key, str) else store.place.name
                origin = f"layer `{layer.name}` in `{name}`"
                number = value if isinstance(value, float) else None
                marked = map_members(value, _mark) if number is None else _Mark()
                found.append(Leftover(kind, store.place, key, origin, marked, number))
    return tuple(found)


def without_constants(leftovers: Sequence[Leftover]) -> tuple[Leftover, ...]:
    """Of all runs of one layer. A float that they agree on is a setting, and no statistic."""
    numbers: dict[Slot, set[float | None]] = {}
    for each in leftovers:
        numbers.setdefault(each.slot, set()).add(each.number)
    return tuple(each for each in leftovers if each.number is None or len(numbers[each.slot]) > 1)


def within(leftovers: Iterable[Leftover], places: Iterable[Place]) -> tuple[Leftover, ...]:
    holders = {id(place.holder) for place in places}
    return tuple(each for each in leftovers if id(each.place.holder) in holders)


def to_follow(foreign: Iterable[Leftover], own: Iterable[Leftover]) -> list[Leftover]:
    """Those that a layer may read, but not use."""
    rebuilt = {each.slot for each in own}
    return [
        each
        for each in foreign
        if each.kind is Kind.STATISTIC or (each.kind is Kind.TABLE and each.slot not in rebuilt)
    ]


def as_traps(leftovers: Iterable[Leftover]) -> list[Store]:
    activations = (each for each in leftovers if each.kind is Kind.ACTIVATION)
    return [_filled(each, lambda _, origin: make_trap(origin)) for each in activations]


def as_tensors(
    leftovers: Iterable[Leftover], origins: Origins, device: torch.device
) -> list[Store]:
    def make(mark: _Mark, origin: str) -> torch.Tensor:
        tensor = torch.empty(mark.shape, dtype=mark.dtype, device=device)
        origins.add([tensor], origin)
        return tensor

    return [_filled(each, make) for each in leftovers]


def _mark(value: Any) -> Any:
    if isinstance(value, FakeTensor):
        return _Mark(tuple(map(_example, value.shape)), value.dtype)
    if isinstance(value, torch.SymInt | torch.SymBool):
        return _example(value)
    return _Mark() if isinstance(value, torch.SymFloat) else value


def _example(size: Any) -> Any:
    return size if isinstance(size, int) else 1 if size.node.hint is None else size.node.hint


def _filled(leftover: Leftover, make: Callable[[_Mark, str], torch.Tensor]) -> Store:
    def fill(each: Any) -> Any:
        return make(each, leftover.origin) if isinstance(each, _Mark) else each

    return Store(leftover.place, {leftover.key: map_members(leftover.value, fill)})
