"""Fake tensors of fixed sizes. PyTorch's own dispatch would take most of a split's time."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

from ppc._fakes.kernel_gaps import FakeMode

_MOST_REMEMBERED = 1 << 14
_RESULTS: dict[Any, tuple[Any, ...]] = {}


@functools.cache
def fake_mode() -> FakeMode:
    return FakeMode(allow_non_fake_inputs=True)


def active_fake_mode() -> Any:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def fake(shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Of the run on fake tensors that is under way, if there is one."""
    if active_fake_mode():
        return torch.empty(shape, dtype=dtype, device=device)
    with torch._C._DisableTorchDispatch():
        return FakeTensor(fake_mode(), torch.empty(shape, dtype=dtype, device="meta"), device)


def run_fake(operation: Any, arguments: Any, keywords: Any) -> Any:
    """From within a dispatch mode."""
    mode, first = fake_mode(), arguments[0] if arguments else None
    if operation.is_view and isinstance(first, FakeTensor):
        with in_kernel_invocation_manager(mode):
            views = operation(*arguments, **keywords)
        if isinstance(views, torch.Tensor):
            return FakeTensor(mode, views, first.fake_device)
        return [FakeTensor(mode, each, first.fake_device) for each in views]
    key = operation, outline(arguments), outline(tuple(keywords.items()))
    if (known := _RESULTS.get(key)) is not None:
        shape, strides, dtype, device = known
        with torch._C._DisableTorchDispatch():
            meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return FakeTensor(mode, meta, device)
    with mode:
        result = operation(*arguments, **keywords)
    is_new = isinstance(result, FakeTensor) and not operation._schema.is_mutable
    if is_new and result.layout == torch.strided:
        if len(_RESULTS) > _MOST_REMEMBERED:
            _RESULTS.clear()
        _RESULTS[key] = result.shape, result.stride(), result.dtype, result.fake_device
    return result


def outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        device = value.fake_device if isinstance(value, FakeTensor) else value.device
        return value.shape, value.layout == torch.strided and value.stride(), value.dtype, device
    return tuple(map(outline, value)) if isinstance(value, tuple | list) else (type(value), value)
