"""Describes a reshape, so that a cut layer's can be looked up among those of the whole layer."""

from typing import Any

import torch

Shape = tuple[int, ...]
Reshape = tuple[Shape, Shape]  # before and after


def is_reshape(operation: Any) -> bool:
    return operation in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def present_size(size: Any) -> int:
    """It leaves no guard on a symbolic size. One that depends on the data counts as 0."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def present_shape(tensor: torch.Tensor) -> Shape:
    return tuple(map(present_size, tensor.shape))
