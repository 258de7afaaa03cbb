"""What crosses between ranks in place of a tensor: its value, and its bytes if they matter."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from _ppc_dry.hollow import blocks, values
from _ppc_dry.hollow.calls import is_float, is_uniform
from _ppc_dry.hollow.native import native
from _ppc_dry.hollow.values import CONSTANT, HOLLOW, LARGE, SMALL, TINY, WRITTEN, Value

_FOLDS = {
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


class Parcel(NamedTuple):
    value: Value  # with a seed, even if it is written
    data: bytes | None


def pack(tensor: torch.Tensor, copies: int = 1) -> Parcel:
    """`copies` is how many such parcels each reader gets."""
    value, size = blocks.read(tensor), tensor.numel()
    if is_float(tensor.dtype):
        is_exact = value.state != HOLLOW and not value.stand_in
        has_bytes = size <= TINY or (is_exact and size <= SMALL and size * copies <= LARGE)
    else:
        has_bytes = value.state == WRITTEN or (size <= LARGE and not is_uniform(value))
        has_bytes |= size <= SMALL
    seed = blocks.seed_of(tensor, value)
    if not has_bytes:
        return Parcel(value if is_uniform(value) else _hollow(value, seed), None)
    data = blocks.bytes_of(tensor, value)
    return Parcel(value._replace(state=WRITTEN, seed=seed, fill=None), data)


def _hollow(value: Value, seed: int) -> Value:
    fill = value.fill if value.state == HOLLOW else None
    return Value(HOLLOW, seed, fill, True, value.from_model, value.overflowed)


def _open(data: bytes, dtype: torch.dtype) -> torch.Tensor:
    return native.frombuffer(bytearray(data), dtype=dtype)


def _flags(parcels: Sequence[Parcel]) -> Value:
    """A stand-in that has crossed is no longer one rank's own data."""
    value = values.merge([each.value for each in parcels])
    return value._replace(from_model=value.from_model or value.stand_in)


def deliver(tensor: torch.Tensor, parcels: Sequence[Parcel]) -> None:
    """Fills a tensor with parcels, one after another. Sizes that do not fit are the verifier's."""
    if tensor.numel() == 0 or not parcels or not _has_storage(tensor):
        return
    value = _flags(parcels)
    filled = [each.data for each in parcels if each.data is not None]
    if len(filled) == len(parcels) and sum(map(len, filled)) == tensor.nbytes:
        blocks.put(tensor, _open(b"".join(filled), tensor.dtype).view(tensor.shape), value)
    else:
        blocks.settle(tensor, value if is_uniform(value) else _hollow(value, value.seed))


def _has_storage(tensor: torch.Tensor) -> bool:
    """FSDP may have freed it by the time that its call is waited for."""
    end = (tensor.storage_offset() + blocks.extent(tensor)) * tensor.element_size()
    return bool(end <= blocks.storage_of(tensor).nbytes())


def deliver_reduced(tensor: torch.Tensor, parcels: Sequence[Parcel], reduction: str) -> None:
    if tensor.numel() == 0 or not _has_storage(tensor):
        return
    value = _flags(parcels)
    filled = [each.data for each in parcels if each.data and len(each.data) == tensor.nbytes]
    if len(filled) == len(parcels) and reduction != "premul_sum":
        rows = _open(b"".join(filled), tensor.dtype).view(len(parcels), -1)
        blocks.put(tensor, _reduce(rows, reduction).view(tensor.shape), value)
    elif value.state == CONSTANT and value.fill is not None and reduction != "premul_sum":
        rows = native.full((len(parcels), 1), value.fill, dtype=tensor.dtype)
        blocks.settle(tensor, values.constant(_reduce(rows, reduction).item(), value))
    else:
        blocks.settle(tensor, _hollow(value, hash((value.seed, len(parcels)))))


def _reduce(rows: torch.Tensor, reduction: str) -> torch.Tensor:
    if reduction in _FOLDS:
        return functools.reduce(_FOLDS[reduction], rows.unbind())
    total = rows.sum(0, dtype=torch.float64 if rows.is_floating_point() else None)
    return (total / len(rows) if reduction == "avg" else total).to(rows.dtype)
