"""Follows which fake tensors were computed from which, through views and writes in place."""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ppc._costs import tensors_in

MICROBATCH = "the microbatch"  # its data, or random numbers drawn for it


class Origins(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._by_storage: dict[StorageWeakRef, frozenset[str]] = {}

    def of(self, *tensors: torch.Tensor) -> frozenset[str]:
        known = (self._by_storage.get(each, ()) for each in _storages(tensors))
        return frozenset().union(*known)

    def add(self, tensors: list[torch.Tensor], *origins: str) -> None:
        for storage in _storages(tensors):
            self._by_storage[storage] = self._by_storage.get(storage, frozenset()).union(origins)

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = operation(*arguments, **(keywords or {}))
        name = operation.overloadpacket.__name__
        if not (name.startswith("new_") or name.endswith("_like")):  # These read only the type.
            self.add(tensors_in(result), *self.of(*tensors_in((arguments, keywords))))
        if torch.Tag.nondeterministic_seeded in operation.tags:
            self.add(tensors_in(result), MICROBATCH)
        return result


def _storages(tensors: Any) -> list[StorageWeakRef]:
    return [StorageWeakRef(t.untyped_storage()) for t in tensors if t.layout == torch.strided]
