"""Follows the real kernel where PyTorch's fake one refuses what that takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

_aten = torch.ops.aten
_ALIGNMENT_BYTES = 16


def _require(condition: Any, text: str) -> None:
    torch._check(condition, lambda: f"_grouped_mm needs {text}")


def _require_aligned(factor: torch.Tensor) -> None:
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    (rows, columns), (down, across) = factor.shape[-2:], factor.stride()[-2:]
    by_columns = guard_or_false(down == 1) and not guard_or_false(across < rows)
    if not by_columns:
        _require(across == 1, "dense rows or columns")
        _require(down >= columns, "dense rows or columns")
    step = (across if by_columns else down) * factor.element_size()
    _require(step % _ALIGNMENT_BYTES == 0, f"strides of a multiple of {_ALIGNMENT_BYTES} bytes")


def _grouped_mm(
    first: torch.Tensor,
    second: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """As in ATen's GroupedMMUtils.h. The fake kernel takes only bfloat16, and pads no rows."""
    dtype, dims = first.dtype, (first.dim(), second.dim())
    _require(dtype in (torch.float32, torch.bfloat16, torch.float16), f"another dtype than {dtype}")
    _require(second.dtype == dtype == (out_dtype or dtype), "one dtype for its factors and result")
    _require(set(dims) <= {2, 3} and bias is None, "factors with 2 or 3 axes, and no bias")
    _require((offs is None) == (dims == (3, 3)), "offsets just if a factor has 2 axes")
    groups = [each.shape[0] for each in (first, second) if each.dim() == 3]
    if offs is not None:
        _require(
            offs.dim() == 1 and offs.dtype == torch.int32, "a vector of dtype int32 as offsets"
        )
        groups.append(offs.shape[0])
    _require(groups[0] == groups[-1], "as many groups in each argument")
    if dims != (2, 2):
        _require(first.shape[-1] == second.shape[-2], "factors whose inner sizes agree")
    _require_aligned(first)
    _require_aligned(second)
    rows, columns, unit = first.shape[-2], second.shape[-1], _ALIGNMENT_BYTES // dtype.itemsize
    padded = (columns + unit - 1) // unit * unit
    if dims[0] != dims[1]:
        return first.new_empty_strided((rows, columns), (padded, 1))
    return first.new_empty_strided((groups[0], rows, columns), (rows * padded, padded, 1))


_KERNELS: dict[Any, Callable[..., Any]] = {_aten._grouped_mm.default: _grouped_mm}


def run_fake(operation: Any, arguments: Any, keywords: Any = None) -> Any:
    """Runs an operator on fake or meta tensors, from within a dispatch mode."""
    return _KERNELS.get(operation, operation)(*arguments, **(keywords or {}))


class FakeMode(FakeTensorMode):
    """It does as `run_fake` for every operator, also in a backward pass."""

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _KERNELS:
            return super().dispatch(func, types, args, kwargs)
        with self:
            return run_fake(func, args, kwargs)
