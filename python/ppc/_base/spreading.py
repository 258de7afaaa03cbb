"""What the lower packages need to know of layers that are spread over ranks. `_spread` does it."""

import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from ppc._base.expressions import Expr

# The custom functions that a backward pass can be split around, and whether each communicates.
SPLITTABLE = {
    "_ToTorchTensorBackward": False,
    "_FromTorchTensorBackward": True,
    "RedistributeBackward": True,
    "FromShardBackward": False,
    "FromCopyBackward": True,
    "ExchangeRowsBackward": True,
}


@dataclass(frozen=True)
class Axes:
    """The sizes of a job, other than the pipeline's."""

    data: int = 1
    tensor: int = 1
    expert: int = 1
    zero: int = 0
    shard: int = 1  # the replicas that share out one copy

    @property
    def cuts_parameters(self) -> bool:
        return self.tensor > 1 or self.expert > 1 or self.zero > 0

    def shards(self, expert: bool) -> int:
        return max(self.shard, self.expert) // self.expert if expert else self.shard

    def members(self, group: str, rank: int) -> list[int]:
        stride = 1 if group == "tensor" else self.tensor
        size = getattr(self, group)
        first = rank - rank // stride % size * stride
        return list(range(first, first + size * stride, stride))


@dataclass(frozen=True)
class Styles:
    """The keywords of `ppc.capture` that say how the model is cut."""

    tp_plan: Mapping[str, Any] | None = None
    sequence_parallel: bool = False
    experts: Sequence[str] | None = None


@dataclass(frozen=True)
class LayerCall:
    """A collective in a layer's pass, in the terms of a model file."""

    name: str
    kind: str
    group: str
    dtype: torch.dtype
    elements: Expr | None  # None for an all-to-all, whose members agree on theirs as they run
    backward: bool
    root: int | None = None  # within the group
    training_only: bool = False
    usual_elements: Expr | None = None  # what an all-to-all sent when it was traced, if known


HELD = "_ppc_held"  # the attribute of a weight, and so of its stand-ins, that has a `Held`


GATHERED = "_ppc_gathered"  # marks a weight that the executor fills, and lets no layer change


@dataclass(frozen=True)
class Held:
    name: str
    is_cut: bool = False  # over the tensor group
    is_expert: bool = False


@dataclass
class Handover:
    """The tensors between two layers of which each rank has a part: the index, and the cut axis."""

    may_be_cut: bool = False
    arriving: tuple[tuple[int, int | None], ...] = ()
    leaving: tuple[tuple[int, int | None], ...] = ()


class Watch(Protocol):
    """Follows one forward and backward pass of a layer."""

    calls: list[LayerCall]

    def running(self, backward: bool) -> AbstractContextManager[Any]: ...
    def forward_begins(self, inputs: list[torch.Tensor]) -> None: ...
    def forward_ended(self, outputs: list[torch.Tensor]) -> None: ...
    def finish(self, error: Exception | None) -> None: ...


class Spread(Protocol):
    handover: Handover

    def watch(self, weights: list[torch.Tensor]) -> Watch | None: ...
    def suspended(self) -> AbstractContextManager[Any]: ...
    def look_of(self, modules: list[nn.Module]) -> Hashable: ...


# No context variable, since autograd's threads must see it.
_SPREADS: list[Spread] = []


@contextmanager
def spread_as(spread: Spread) -> Iterator[None]:
    _SPREADS.append(spread)
    try:
        yield
    finally:
        _SPREADS.pop()


def present_spread() -> Spread | None:
    return _SPREADS[-1] if _SPREADS else None


def unspread() -> AbstractContextManager[Any]:
    """The modules as their user wrote them."""
    return _SPREADS[-1].suspended() if _SPREADS else nullcontext()


def is_dtensor(value: object) -> bool:
    """Without the import, which is slow."""
    library = sys.modules.get("torch.distributed.tensor")
    return library is not None and isinstance(value, library.DTensor)


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor
