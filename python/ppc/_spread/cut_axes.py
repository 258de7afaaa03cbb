"""Finds code that takes a rank's part of an axis for the whole, as a softmax along it would.

It follows an axis only through operations in which that is plain to see.
"""

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakTensorKeyDictionary

from ppc._costs.costs import splits_an_axis
from ppc._fakes.labels import storage_of

_KEEPING = {"_to_copy", "clone", "detach", "alias", "expand", "native_dropout"}
_ALONG = {
    *("slice", "select", "split", "split_with_sizes", "unbind", "cat", "roll", "flip", "unfold"),
    *("glu", "_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cumprod", "sort"),
}
_REDUCING = {"sum", "mean", "amax", "amin", "var", "var_mean", "logsumexp", "linalg_vector_norm"}


def _sizes(tensor: Tensor) -> list[Any]:
    """Comparing these leaves no guard on a symbolic size."""
    return [each.node.expr if isinstance(each, torch.SymInt) else each for each in tensor.shape]


def _named_axes(named: dict[str, Any], rank: int, default: Any) -> list[int]:
    given = next((named[x] for x in ("dim", "dims", "dimension") if x in named), default)
    return [each % rank - rank for each in ([given] if isinstance(given, int) else given or ())]


class CutAxes:
    """Axes count from the last, which is -1, so that broadcasting keeps them."""

    def __init__(self) -> None:
        self.of: Any = WeakTensorKeyDictionary()
        self._terms: dict[int, Any] = {}  # by storage: results over only this rank's part

    def parts_made(self, operation: Any, given: Tensor, result: Tensor) -> tuple[int, ...]:
        """If this splits a cut axis: the sizes after the first, which the cut must not change."""
        if (axis := self.of.get(given)) is None or not splits_an_axis(operation, given, result):
            return ()
        at, after = given.dim() + axis, _sizes(result)
        is_split = _sizes(given)[:at] == after[:at] and _sizes(given)[at] != after[at]
        return (
            tuple(after[at + 1 :])
            if is_split and all(type(x) is int for x in after[at + 1 :])
            else ()
        )

    def settle(self, tensor: Tensor) -> None:
        self._terms.pop(storage_of(tensor), None)

    def follow(
        self, operation: Any, named: dict[str, Any], operands: list[Tensor], results: list[Tensor]
    ) -> bool:
        """False if the operation mixes values along a cut axis."""
        name = operation.overloadpacket.__name__.rstrip("_")
        axes = [self.of[each] for each in operands if each in self.of]
        if torch.Tag.pointwise in operation.tags or name in _KEEPING:
            if any(map(self._is_term, operands)):
                self._note_terms(results)
                return not axes
            self.of.update(dict.fromkeys(results, axes[0]) if axes else {})
            return True
        if not results or (axis := self.of.get(operands[0]) if operands else None) is None:
            return True
        given, result = operands[0], results[0]
        if name in _REDUCING:
            along = _named_axes(named, given.dim(), None)
            if not along or axis in along:
                self._note_terms(results)
                return True
        elif _mixes(name, named, given, result, axis):
            return False
        if (moved := _axis_in(name, named, given, result, axis)) is not None:
            self.of.update({each: moved for each in results if each.dim() == result.dim()})
        return True

    def _is_term(self, tensor: Tensor) -> bool:
        known = self._terms.get(storage_of(tensor))
        return known is not None and not known.expired()

    def _note_terms(self, tensors: list[Tensor]) -> None:
        for each in tensors:
            self._terms[storage_of(each)] = StorageWeakRef(each.untyped_storage())


def _mixes(name: str, named: dict[str, Any], given: Tensor, result: Tensor, axis: int) -> bool:
    if name in ("slice", "constant_pad_nd") and _sizes(result)[axis] != _sizes(given)[axis]:
        return True
    if name == "constant_pad_nd":
        return any(named["pad"][-2 * axis - 2 : -2 * axis])
    if name in _ALONG and name != "slice":
        default = -1 if name in ("glu", "sort") else 0
        return axis in _named_axes(named, given.dim(), default)
    if "normalized_shape" in named:
        return len(named["normalized_shape"]) >= -axis
    if name.startswith("_scaled_dot_product"):
        return axis >= -2
    return name == "convolution" and given.dim() + axis >= 2


def _axis_in(
    name: str, named: dict[str, Any], given: Tensor, result: Tensor, axis: int
) -> int | None:
    rank, before, after = given.dim(), _sizes(given), _sizes(result)
    if name == "transpose":
        first, second = (named[each] % rank - rank for each in ("dim0", "dim1"))
        return int({first: second, second: first}.get(axis, axis))
    if name == "permute":
        return int(_named_axes(named, rank, None).index(axis) - rank)
    if name in ("view", "_unsafe_view", "unsqueeze"):
        at = rank + axis
        has_one_part = name != "unsqueeze" and len(after) > rank and after[axis - 1] == 1
        if before[axis:] == after[axis:] and not has_one_part:
            return axis
        # Of an axis that is split, the first part is the one that is cut.
        is_kept = at < len(after) and before[:at] == after[:at] and after[at] != 1
        return at - len(after) if is_kept else None
    keeps = name in _ALONG | _REDUCING or "normalized_shape" in named or name == "constant_pad_nd"
    return axis if keeps and result.dim() == rank else None
