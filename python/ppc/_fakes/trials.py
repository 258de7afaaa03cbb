"""Tries on real tensors what failed on fake ones, so that no layer is blamed for a fake kernel."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

_MOST_ELEMENTS = 1 << 22
_LARGEST_KEPT = 32  # of the sizes, where tensors have to shrink
_SOME_COUNT = 2  # for a size that depends on the data


@dataclass(frozen=True)
class _Type:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def _number(size: Any) -> Any:
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    return size.node.pytype(_SOME_COUNT) if size.node.hint is None else size.node.hint


def _described(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return _number(value)
    strides = value.stride() if value.layout == torch.strided else ()
    sizes, steps = (tuple(map(_number, each)) for each in (value.shape, strides))
    return _Type(sizes, steps, value.dtype, value.device)


@contextmanager
def for_real(device: torch.device) -> Iterator[None]:
    """It leaves the generators as they were."""
    devices = [] if device.type == "cpu" else [device]
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"),
    ):
        yield


class Trial:
    """One call of an operator. It holds no tensor."""

    def __init__(self, operation: Any, arguments: Any, keywords: Any) -> None:
        self.operation = operation
        self._given = tree_map(_described, (tuple(arguments), dict(keywords or {})))
        self._types = [each for each in tree_leaves(self._given) if isinstance(each, _Type)]

    @property
    def is_possible(self) -> bool:
        """Other libraries' operators may do anything, such as wait for another rank."""
        return bool(self.operation.namespace == "aten")

    def works(self) -> bool:
        devices = [each.device for each in self._types if each.device.type != "cpu"]
        # Zeros are good indices and probabilities, and ones are good divisors.
        for value in (0, 1) if self.is_possible else ():
            try:
                with for_real(devices[0] if devices else torch.device("cpu")):
                    arguments, keywords = tree_map(self._maker(value), self._given)
                    self.operation(*arguments, **keywords)
            except Exception:
                continue
            return True
        return False

    def _maker(self, value: int) -> Callable[[Any], Any]:
        smaller = self._smaller_sizes()

        def make(given: Any) -> Any:
            if not isinstance(given, _Type):
                return smaller.get(given, given) if type(given) is int else given
            sizes = [smaller.get(each, each) for each in given.sizes]
            options: dict[str, Any] = {"dtype": given.dtype, "device": given.device}
            if smaller or len(given.strides) != len(sizes):
                return torch.full(sizes, value, **options)
            extent = 1 + sum(max(0, n - 1) * x for n, x in zip(sizes, given.strides, strict=True))
            return torch.full([extent], value, **options).as_strided(sizes, given.strides)

        return make

    def _smaller_sizes(self) -> dict[int, int]:
        """Sizes keep their order and their alignment, and those that differ still do."""
        if all(torch.Size(each.sizes).numel() <= _MOST_ELEMENTS for each in self._types):
            return {}
        smaller, latest = {}, _LARGEST_KEPT
        for size in sorted({n for each in self._types for n in each.sizes if n > _LARGEST_KEPT}):
            smaller[size] = latest = latest + 1 + (size - latest - 1) % 16
        return smaller
