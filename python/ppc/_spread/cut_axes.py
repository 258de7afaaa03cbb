"""Finds code that takes a rank's part of an axis for the whole, as a softmax along it would.

It loses sight of an axis where only values could tell its place, as after indexing by a tensor.
"""

import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakTensorKeyDictionary

from ppc._base.reshapes import Reshape, Shape, is_reshape, present_shape, present_size
from ppc._costs.lifetimes import storage_reference

_KEEPING = {"_to_copy", "clone", "detach", "alias", "expand", "repeat", "native_dropout"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_OVER_LAST_AXES = re.compile(r"(?:pool|pad|upsample_[a-z_]+)(\d)d")


@dataclass(frozen=True)
class _Cut:
    """Along `axis`, the ranks of the group take turns to hold `run` places of the whole tensor."""

    axis: int  # counted from the last, which is -1, so that broadcasting keeps it
    run: int


class Outcome(Enum):
    TERM = auto()  # a result over only this rank's part, which a sum has yet to complete
    MIXED = auto()
    OTHER_PARTS = auto()  # a reshape whose parts the cut makes smaller, and not fewer


class CutAxes:
    def __init__(
        self, members: int, whole_reshapes: Set[Reshape], varies: Callable[[Tensor], bool]
    ) -> None:
        self._members, self._whole_reshapes, self._varies = members, whole_reshapes, varies
        self._cuts: Any = WeakTensorKeyDictionary()
        self._terms: set[StorageWeakRef] = set()

    @functools.cached_property
    def _whole_outlines(self) -> set[tuple[frozenset[int], frozenset[int]]]:
        return set(map(_outline, [*self._whole_reshapes, ((), ())]))

    def note(self, tensor: Tensor, axis: int) -> None:
        self._cuts[tensor] = _Cut(axis, present_shape(tensor)[axis])

    def axis_of(self, tensor: Tensor) -> int | None:
        cut = self._cuts.get(tensor)
        return cut.axis if cut and cut.run == present_shape(tensor)[cut.axis] else None

    def settle(self, tensor: Tensor) -> None:
        self._terms.discard(storage_reference(tensor))

    def follow(
        self, operation: Any, named: dict[str, Any], operands: list[Tensor], results: list[Tensor]
    ) -> Outcome | None:
        """Gives the fault, if the operation would compute something else than on whole tensors."""
        varying = list(filter(self._varies, operands))
        cut = [each for each in varying if each in self._cuts]
        found: _Cut | Outcome | None = None
        if any(storage_reference(each) in self._terms for each in varying):
            found = Outcome.MIXED if cut else Outcome.TERM
        elif cut:
            found = self._after(operation, named, operands, cut, results[0])
        # Integers route tokens, and sorting those of a cut sequence is no fault.
        results = list(filter(_is_continuous, results))
        if found is Outcome.TERM:
            self._terms.update(map(storage_reference, results))
        elif isinstance(found, Outcome):
            return found
        elif found:
            for each in (x for x in results if x.dim() == results[0].dim() >= -found.axis):
                if (size := present_shape(each)[found.axis]) and size % found.run == 0:
                    self._cuts[each] = found
        return None

    def _after(
        self,
        operation: Any,
        named: dict[str, Any],
        operands: list[Tensor],
        cut_operands: list[Tensor],
        result: Tensor,
    ) -> _Cut | Outcome | None:
        name = operation.overloadpacket.__name__.rstrip("_")
        cut: _Cut = self._cuts[cut_operands[0]]
        before, after = present_shape(cut_operands[0]), present_shape(result)
        if 0 in before:
            return None
        if torch.Tag.pointwise in operation.tags or name in _KEEPING:
            return cut if all(self._cuts[x] == cut for x in cut_operands) else Outcome.MIXED
        if is_reshape(operation):
            return self._reshaped(cut, before, after)
        if name in _PRODUCTS:
            left, right = (self._cuts.get(x) if self._varies(x) else None for x in operands[-2:])
            return _multiplied(left, right, present_shape(operands[-2])[-1])
        if name.startswith("_scaled_dot_product"):
            return Outcome.MIXED if cut.axis >= -2 else self._cuts.get(operands[0])
        if not all(map(_is_continuous, operands)):
            return None
        if (order := _order_after(name, named, len(before))) is not None:
            return replace(cut, axis=order.index(cut.axis) - len(before))
        if _reaches_along(name, named, cut.axis, len(before)):
            return Outcome.MIXED
        if name == "slice" and named.get("dim", 0) % len(before) - len(before) == cut.axis:
            return _sliced(cut, named, before[cut.axis], after[cut.axis])
        return _by_named_axes(operation, named, cut, before, after)

    def _reshaped(self, cut: _Cut, before: Shape, after: Shape) -> _Cut | Outcome | None:
        """One head a rank looks like an axis that is not cut, so the whole layer has to tell."""

        def whole(shape: Shape, axis: int) -> Shape:
            return (*shape[:axis], shape[axis] * self._members, *shape[axis:][1:])

        possible, wholes = [], {}
        for axis in range(-len(after), 0):
            run, rest = divmod(cut.run * _inside(before, cut.axis), _inside(after, axis))
            if not rest and after[axis] % run == 0:
                possible.append(_Cut(axis, run))
            wholes[axis] = whole(before, cut.axis), whole(after, axis)
        seen = [axis for axis, each in wholes.items() if each in self._whole_reshapes]
        if not seen and before[cut.axis] > 1:  # einsum puts an axis of size 1 elsewhere.
            seen = [axis for axis, x in wholes.items() if _outline(x) in self._whole_outlines]
        # The whole layer may have run on another length than a sequence that is cut.
        may_be_length = cut.axis < -1 and cut.run > 1
        found = [x for x in possible if x.axis in seen or (may_be_length and x.run == cut.run)]
        if seen and not found:
            return Outcome.OTHER_PARTS
        return found[0] if len(found) == 1 else None


def _is_continuous(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _outline(reshape: Reshape) -> tuple[frozenset[int], frozenset[int]]:
    """The strides that it ends and that it starts, in units of the inner axes that it keeps.

    So splitting off heads looks the same for any batch.
    """
    old, new = ({*itertools.accumulate(each[::-1], operator.mul), 1} for each in reshape)
    unit = max((x for x in old & new if 0 < x < min(old ^ new, default=0)), default=1)
    return frozenset(x // unit for x in old - new), frozenset(x // unit for x in new - old)


def _inside(shape: Shape, axis: int) -> int:
    return math.prod(shape[len(shape) + axis + 1 :])


def _multiplied(left: _Cut | None, right: _Cut | None, depth: int) -> _Cut | Outcome | None:
    if left and right:
        if left.run == right.run and (left.axis, right.axis) == (-1, -2):
            return Outcome.TERM
        return left if left == right and left.axis == -3 else Outcome.MIXED
    cut, summed = (left, -1) if left else (right, -2)
    if cut and cut.axis == summed:  # A weight's part is one run.
        return Outcome.TERM if cut.run == depth else Outcome.MIXED
    return cut


def _order_after(name: str, named: dict[str, Any], rank: int) -> list[int] | None:
    if name == "permute":
        return [each % rank - rank for each in named["dims"]]
    if name not in ("transpose", "t"):
        return None
    order, first, second = list(range(-rank, 0)), named.get("dim0", 0), named.get("dim1", -1)
    order[first], order[second] = order[second], order[first]
    return order


def _reaches_along(name: str, named: dict[str, Any], axis: int, rank: int) -> bool:
    """For the operators that do not name the axes along which they work."""
    if name == "constant_pad_nd":
        return any(named["pad"][-2 * axis - 2 :][:2])
    if "normalized_shape" in named:
        return len(named["normalized_shape"]) >= -axis
    if count := _OVER_LAST_AXES.search(name):
        return int(count[1]) >= -axis
    if "batch_norm" in name:
        return rank + axis != 1
    return rank + axis >= {"native_group_norm": 1, "convolution": 2}.get(name, rank)


def _sliced(cut: _Cut, named: dict[str, Any], before: int, after: int) -> _Cut | Outcome:
    """Every n-th place, as of interleaved projections, is the same set on whole tensors."""
    step = present_size(named.get("step", 1))
    is_even = after * step == before and cut.run % step == 0
    return replace(cut, run=cut.run // step) if is_even else Outcome.MIXED


def _by_named_axes(
    operation: Any, named: dict[str, Any], cut: _Cut, before: Shape, after: Shape
) -> _Cut | Outcome | None:
    declared = (x for x in operation._schema.arguments if x.name in ("dim", "dims", "dimension"))
    if (argument := next(declared, None)) is None:
        return Outcome.TERM if not after else cut if len(after) == len(before) else None
    given = named.get(argument.name, argument.default_value)
    rank = max(len(before), len(after))
    given = [given] if isinstance(given, int) else given or range(rank)
    axes = [each % rank - rank for each in given]
    if operation.overloadpacket.__name__.rstrip("_") in ("unsqueeze", "stack"):
        return replace(cut, axis=cut.axis - (axes[0] >= cut.axis))
    if len(after) > len(before):  # as of unfold, whose windows come last
        return Outcome.MIXED if given[0] % len(before) - len(before) == cut.axis else None
    if cut.axis in axes:
        is_reduced = len(after) < len(before) or after[cut.axis] == 1
        return Outcome.TERM if is_reduced and not operation.is_view else Outcome.MIXED
    if len(after) == len(before) - len(axes):
        return replace(cut, axis=cut.axis + sum(each > cut.axis for each in axes))
    return cut if len(after) == len(before) else None
