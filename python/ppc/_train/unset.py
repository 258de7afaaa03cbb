"""Keeps track of tensors that left the meta device with no values, until something gives them some.

Their unset elements hold a mark, so it does not matter by which route the values arrive. In a
floating-point type that is a NaN which no arithmetic makes. A single byte has no value to spare,
so there the mark counts only while nothing has written to the tensor.
"""

import weakref
from collections.abc import Iterable, Set
from dataclasses import dataclass

import torch
from torch import nn

from ppc._base.errors import Location, bad_input
from ppc._base.layers import Layer
from ppc._base.spreading import local_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SET_IT = (
    "set it in the module's reset_parameters, or pass Pipeline an init= function that fills a "
    "module's own tensors; for a transformers model, that is `init=model._init_weights`"
)


def _has_nan(tensor: torch.Tensor) -> bool:
    return bool((tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    values = local_of(tensor).detach()
    return torch.view_as_real(values) if values.is_complex() else values


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    real = _real(tensor)
    return real.view(_INTEGERS[real.element_size()])


def _mark_for(tensor: torch.Tensor) -> int:
    if tensor.dtype == torch.bool:
        return 1
    return -27 if _has_nan(tensor) else int(torch.iinfo(_bits(tensor).dtype).min) + 27


def mark(tensor: torch.Tensor) -> None:
    _bits(tensor).fill_(_mark_for(tensor))


def clear(tensor: torch.Tensor) -> None:
    _bits(tensor).zero_()


def follows_from_mark(tensor: torch.Tensor) -> torch.Tensor:
    """The elements that were left alone since `mark`, or happen to have been set to its value."""
    return _real(tensor).isnan() if _has_nan(tensor) else _bits(tensor) == _mark_for(tensor)


def follows_from_clear(tensor: torch.Tensor) -> torch.Tensor:
    return ~_real(tensor).isnan() if _has_nan(tensor) else _bits(tensor) == 0


@dataclass
class _Record:
    name: str
    tensor: torch.Tensor
    title: str
    location: Location
    is_partial: bool
    count: int
    version: int = 0

    def count_marks(self) -> int:
        return int((_bits(self.tensor) == _mark_for(self.tensor)).sum())

    def watch(self) -> None:
        self.version = self.tensor._version

    def holds(self, module: nn.Module) -> bool:
        if self.tensor.is_meta or id(getattr(module, self.name, None)) != id(self.tensor):
            return False
        if self.tensor.element_size() > 1:
            # The first element mostly tells, which saves a pass over a large tensor.
            first = _bits(self.tensor).flatten()[:1]
            return bool((first == _mark_for(self.tensor)).any()) or self.count_marks() > 0
        return self.tensor._version == self.version and self.count_marks() == self.count


_RECORDS: weakref.WeakKeyDictionary[nn.Module, list[_Record]] = weakref.WeakKeyDictionary()


def note(module: nn.Module, name: str, unset: torch.Tensor | None, layer: Layer) -> None:
    """Keeps track of the elements where `unset` holds, and marks them. None: all have the mark."""
    tensor = getattr(module, name)
    record = _Record(name, tensor, f"layer `{layer.name}`", layer.location, False, tensor.numel())
    if unset is not None:
        _bits(tensor).masked_fill_(unset, _mark_for(tensor))
        record.is_partial, record.count = not unset.all(), record.count_marks()
    record.watch()
    _RECORDS.setdefault(module, []).append(record)


def forget(filled: Set[torch.Tensor]) -> None:
    for records in _RECORDS.values() if filled else ():
        records[:] = [each for each in records if each.tensor not in filled]


def follow(old: torch.Tensor, new: torch.Tensor) -> None:
    """For a tensor that has been given this rank's part of another, marks and all."""
    for record in (x for records in _RECORDS.values() for x in records if x.tensor is old):
        record.tensor = new


def _pending(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, _Record]]:
    found = []
    for module in modules if _RECORDS else ():
        if records := [each for each in _RECORDS.pop(module, ()) if each.holds(module)]:
            _RECORDS[module] = records
            found += [(module, each) for each in records]
    return found


def tensors(modules: Iterable[nn.Module]) -> set[torch.Tensor]:
    return {record.tensor for _, record in _pending(modules)}


class Watch:
    """What is unset now. `resume` passes over the writes since, if they left the marks in place."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._records = [record for _, record in _pending(modules)]

    def resume(self) -> None:
        for record in self._records:
            record.watch()


def refuse_any(modules: Iterable[nn.Module]) -> None:
    if not (pending := _pending(modules)):
        return
    # One that no checkpoint holds comes first: it is the one that a load will not cure.
    unsaved = [each for each in pending if each[1].name in each[0]._non_persistent_buffers_set]
    module, record = (unsaved or pending)[0]
    part = "part of " if record.is_partial else ""
    others = f", nor {len(pending) - 1} more on this rank" if len(pending) > 1 else ""
    raise bad_input(
        f"{part}`{record.name}` of a {type(module).__name__} in {record.title} was on the meta "
        f"device, and nothing has set it{others}",
        f"no state dict holds this buffer, so {_SET_IT}"
        if unsaved
        else "load it first, with pipe.load_state_dict or ppc.load_checkpoint, or with "
        f"pipe.load_pretrained; or {_SET_IT}",
        record.location,
    )
