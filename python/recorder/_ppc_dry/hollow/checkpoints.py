"""The files of torch.save, of which large floating-point tensors are neither written nor read."""

import json
import mmap
import sys
import zlib
from typing import Any

import torch
from _ppc_patches import wrap

from _ppc_dry.hollow import blocks, mode, places, storages, values
from _ppc_dry.hollow.calls import is_float
from _ppc_dry.hollow.native import native
from _ppc_dry.hollow.values import HOLLOW, SMALL, TRUE, Value

_MAP_NORESERVE = 0x4000


def _note_of(name: str) -> str:
    """The record that says what a storage held."""
    return name.replace("data/", "hollow/")


class _Writer:
    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def write_record(self, name: str, data: Any, size: int) -> None:
        if isinstance(data, torch.UntypedStorage):
            hollow = storages.hollow_value(data)
            value = hollow or values.merge(blocks.block_in(data).values)
            if value != TRUE:
                note = json.dumps(value._replace(fill=None) if value.state == HOLLOW else value)
                self._archive.write_record(_note_of(name), note, len(note))
            if hollow is not None:
                data, size = "", 0
        self._archive.write_record(name, data, size)


class _Reader:
    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def get_storage_from_record(self, name: str, size: int, kind: Any) -> torch.Tensor:
        dtype = sys._getframe(1).f_locals["dtype"]  # PyTorch asks for bytes, whatever they hold.
        value = TRUE
        if self._archive.has_record(_note_of(name)):
            value = Value(*json.loads(self._archive.get_record(_note_of(name))))
        elif is_float(dtype) and size > SMALL * dtype.itemsize:
            value = Value(HOLLOW, zlib.crc32(name.encode()), stand_in=True)
        with mode.turned_off():
            if value.state == values.WRITTEN:
                tensor = self._archive.get_storage_from_record(name, size, kind)
            else:
                tensor = native.empty(size, dtype=torch.uint8)
        blocks.attach(blocks.storage_of(tensor), places.HOST, value)
        return tensor


def _save(save: Any, value: Any, archive: Any, *args: Any) -> Any:
    return save(value, _Writer(archive), *args)


def _load(load: Any, archive: Any, *args: Any, **kwargs: Any) -> Any:
    return load(_Reader(archive), *args, **(kwargs | {"overall_storage": None}))


def _tag(storage: Any) -> str | None:
    block = storage.__dict__.get("_ppc_block")
    return f"cuda:{block.place}" if block is not None and block.place >= 0 else None


def _restore(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    untyped = getattr(storage, "_untyped_storage", storage)
    blocks.block_in(untyped).move(places.of_device(torch.device(location)))
    return storage


def _map_file(map_file: Any, filename: Any, shared: bool = False, nbytes: int = 0) -> Any:
    """A private mapping counts as memory unless it says that it will not be written."""
    if shared or not nbytes:
        return map_file(filename, shared, nbytes)
    with open(filename, "rb") as file:
        pages = mmap.mmap(file.fileno(), nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return native.frombuffer(pages, dtype=torch.uint8).untyped_storage()


def install() -> None:
    wrap(torch.serialization, "_save", _save)
    wrap(torch.serialization, "_load", _load)
    torch.serialization.register_package(0, _tag, _restore)
    map_file = torch.UntypedStorage.from_file
    torch.UntypedStorage.from_file = staticmethod(lambda *a, **k: _map_file(map_file, *a, **k))
