"""Describes a reshape, so that a cut layer's can be looked up among those of the whole layer."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

Shape = tuple[int, ...]
Reshape = tuple[frozenset[int], frozenset[int]]


def is_reshape(operation: Any) -> bool:
    return operation in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def present_size(size: Any) -> int:
    """It leaves no guard on a symbolic size. One that depends on the data counts as 0."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def present_shape(tensor: torch.Tensor) -> Shape:
    return tuple(map(present_size, tensor.shape))


def reshape_between(before: Sequence[int], after: Sequence[int]) -> Reshape:
    """The strides that it ends and that it starts, in units of the axes inside that it keeps.

    So splitting off heads looks the same for any batch.
    """
    old, new = ({*itertools.accumulate(each[::-1], operator.mul), 1} for each in (before, after))
    unit = max((x for x in old & new if 0 < x < min(old ^ new, default=0)), default=1)
    return frozenset(x // unit for x in old - new), frozenset(x // unit for x in new - old)
