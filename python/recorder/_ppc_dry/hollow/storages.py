"""Storages as a script handles them directly: resized, copied, pickled or sent to a loader."""

import copyreg
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from _ppc_patches import wrap

from _ppc_dry.hollow import blocks, mode, values
from _ppc_dry.hollow.values import HOLLOW, SMALL, TRUE, UNSET, WRITTEN, Value

Storage = torch.UntypedStorage


def hollow_value(storage: Any) -> Value | None:
    """The value of a storage whose bytes are not worth keeping."""
    block = blocks.block_in(storage)
    if len(set(block.values)) > 1:
        with mode.turned_off():
            blocks.fill_in_constants(storage)
    if all(each.state == WRITTEN for each in block.values):
        return None
    value = values.merge(block.values)
    is_mixed = value.state != HOLLOW and value.fill is None
    return value._replace(state=HOLLOW, stand_in=True) if is_mixed else value


def make(size: int, place: int, value: Value) -> Any:
    with mode.turned_off():
        storage = Storage(size)
    blocks.attach(storage, place, value)
    return storage


def _resize(resize: Any, storage: Any, size: int) -> Any:
    """FSDP frees and restores a layer's weights so."""
    block = blocks.block_in(storage)
    was_empty = block.size == 0
    resize(storage, size)
    block.resize(size)
    if was_empty:
        block.assign(0, size, UNSET if size > SMALL else TRUE)
        block.label("parameters")
    return storage


def _copy(copy: Any, target: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    source = getattr(source, "_untyped_storage", source)
    if "meta" in (target.device.type, source.device.type):
        return copy(target, source, *args, **kwargs)
    theirs, own = blocks.block_in(source), blocks.block_in(target)
    ranges = list(zip(theirs.starts, [*theirs.starts[1:], theirs.size], theirs.values, strict=True))
    with mode.turned_off():
        for start, stop, value in ranges:
            if value.state == WRITTEN and stop > start:
                copy(target[start:stop], source[start:stop])
    own.starts, own.values = list(theirs.starts), list(theirs.values)
    return target


def _clone(storage: Any) -> Any:
    if storage.device.type == "meta":
        return Storage(storage.nbytes(), device="meta")
    return make(storage.nbytes(), blocks.block_in(storage).place, TRUE).copy_(storage)


def _restore(storage: Any, place: int, value: Value) -> Any:
    blocks.attach(storage, place, value)
    return storage


def _send_to_process(reduce: Any, storage: Any) -> Any:
    block = blocks.block_in(storage)
    if (value := hollow_value(storage)) is not None:
        return make, (block.size, block.place, value)
    with mode.turned_off():
        rebuild, arguments = reduce(storage)
    return _receive_from_process, (rebuild, arguments, block.place, values.merge(block.values))


def _receive_from_process(rebuild: Any, arguments: Any, place: int, value: Value) -> Any:
    storage = rebuild(*arguments)
    return _restore(getattr(storage, "_untyped_storage", storage), place, value)


def _share(share: Any, storage: Any, *args: Any, **kwargs: Any) -> Any:
    if hollow_value(storage) is not None:
        return storage
    with mode.turned_off():
        return share(storage, *args, **kwargs)


def _typed(storage: Any, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _retyped(storage: Any, place: int, value: Value) -> Any:
    _restore(storage._untyped_storage, place, value)
    return storage


class _Pickled:
    """Lets `pickle` call a function with the result of another."""

    def __init__(self, reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


def _pickle(storage: Any) -> Any:
    """For object collectives. Bytes that are not sent would be zeros that nobody doubts."""
    block = blocks.block_in(storage._untyped_storage)
    if (value := hollow_value(storage._untyped_storage)) is not None:
        return _typed, (_Pickled((make, (block.size, block.place, value))), storage.dtype)
    return _retyped, (_Pickled(storage.__reduce__()), block.place, values.merge(block.values))


def install() -> None:
    wrap(Storage, "resize_", _resize)
    wrap(Storage, "copy_", _copy)
    wrap(Storage, "share_memory_", _share)
    Storage.clone = _clone
    copyreg.pickle(torch.storage.TypedStorage, _pickle)
    reductions = torch.multiprocessing.reductions
    wrap(reductions, "reduce_storage", _send_to_process)
    ForkingPickler.register(Storage, reductions.reduce_storage)
