"""Fills the gaps in the server's heap. A child that allocated there would copy a page for each."""

import ctypes
from typing import Any

_RUN = 16  # So many blocks in a row mean that the scattered gaps are used up.
_MOST_BLOCKS = 200_000


def _fill(allocate: Any, size: int) -> None:
    allocate.restype, allocate.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    previous = run = 0
    for _ in range(_MOST_BLOCKS):
        address = allocate(size)
        run = run + 1 if 0 < address - previous <= size + 16 else 0
        if run == _RUN:
            return
        previous = address


def fill_gaps() -> None:
    for size in range(16, 513, 16):  # Python's own classes of small objects
        _fill(ctypes.pythonapi["PyObject_Malloc"], size)
    for size in range(1016, 0, -16):
        _fill(ctypes.CDLL(None)["malloc"], size)
