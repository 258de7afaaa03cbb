"""Safetensors files, of which large floating-point tensors are neither written nor read.

The library's own reader and writer touch every byte. A file is the length of a JSON header, that
header, and the tensors' bytes at the offsets that it gives.
"""

import json
import math
import os
import struct
import zlib
from typing import Any

import torch
from _ppc_patches import wrap

from _ppc_dry import imports
from _ppc_dry.hollow import blocks, mode, places
from _ppc_dry.hollow.calls import is_float
from _ppc_dry.hollow.native import native
from _ppc_dry.hollow.values import HOLLOW, SMALL, WRITTEN, Value

_LENGTH = struct.Struct("<Q")
_MARK = b"\n"  # The library pads a header with spaces, so this tells a dry run's own files.
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool},
    **{"F8_E8M0": torch.float8_e8m0fnu, "C64": torch.complex64},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def _is_skipped(dtype: torch.dtype, size: int) -> bool:
    """Quantized weights are bytes."""
    return size > SMALL and (is_float(dtype) or dtype.itemsize == 1)


def _save(tensors: dict[str, torch.Tensor], filename: Any, metadata: Any = None) -> None:
    """Leaves a hole in the file for each large tensor of weights."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    order, end = sorted(tensors, key=lambda name: -tensors[name].element_size()), 0
    for name in order:
        tensor = tensors[name]
        if not tensor.is_contiguous():
            raise ValueError(f"the tensor `{name}` is not contiguous, which safetensors requires")
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode() + _MARK
    text += _MARK * (-len(text) % 8)
    with open(filename, "wb") as file, mode.turned_off():
        start = file.write(_LENGTH.pack(len(text)) + text)
        for name in order:
            tensor, value = tensors[name], blocks.read(tensors[name])
            if not _is_skipped(tensor.dtype, tensor.numel()):
                file.seek(start + header[name]["data_offsets"][0])
                file.write(blocks.bytes_of(tensor, value))
        file.truncate(start + end)


class _File:
    def __init__(self, path: str, device: Any) -> None:
        self._path, self.device = path, device
        with open(path, "rb") as file:
            header = file.read(*_LENGTH.unpack(file.read(_LENGTH.size)))
            self.entries, self._is_own = json.loads(header), header.endswith(_MARK)
            self._start = file.tell()
        self._metadata = self.entries.pop("__metadata__", None)

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def metadata(self) -> Any:
        return self._metadata

    def keys(self) -> list[str]:
        return sorted(self.entries)

    def offset_keys(self) -> list[str]:
        return sorted(self.entries, key=lambda name: self.entries[name]["data_offsets"])

    def on_host(self, name: str) -> torch.Tensor:
        entry = self.entries[name]
        dtype, (start, stop) = _DTYPES[entry["dtype"]], entry["data_offsets"]
        size = math.prod(entry["shape"])
        is_hollow = _is_skipped(dtype, size)
        with mode.turned_off():
            tensor = native.empty(entry["shape"], dtype=dtype)
            if size and not is_hollow:
                with open(self._path, "rb") as file:
                    file.seek(self._start + start)
                    data = native.frombuffer(bytearray(file.read(stop - start)), dtype=dtype)
                tensor.copy_(data.view(tensor.shape))
        value = Value(WRITTEN, stand_in=self._is_own and is_float(dtype))
        if is_hollow:
            value = Value(HOLLOW, zlib.crc32(name.encode()), stand_in=True)
        blocks.attach(blocks.storage_of(tensor), places.HOST, value)
        return tensor

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.on_host(name).to(self.device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self.offset_keys()}

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self, name)


class _Slice:
    def __init__(self, file: _File, name: str) -> None:
        self._file, self._name, self._entry = file, name, file.entries[name]

    def get_shape(self) -> list[int]:
        return list(self._entry["shape"])

    def get_dtype(self) -> str:
        return str(self._entry["dtype"])

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._file.on_host(self._name)[index].contiguous().to(self._file.device)


def _open(open_file: Any, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> Any:
    if framework not in ("pt", "torch", "pytorch"):
        return open_file(filename, framework, device, **kwargs)
    open_file(filename, "numpy")  # It checks the header, and raises the library's own errors.
    return _File(os.fspath(filename), device)


def install() -> None:
    imports.after_import("safetensors", lambda module: wrap(module, "safe_open", _open))
    imports.after_import("safetensors.torch", lambda module: setattr(module, "save_file", _save))
