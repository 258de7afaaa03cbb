"""Calls into the library that holds the compiler and the verifier. It needs no LibTorch."""

import ctypes
import json
import operator
from typing import Any

import ppc_launcher


def _load(kind: type[ctypes.CDLL]) -> ctypes.CDLL:
    path = ppc_launcher.compiled_folder() / "lib" / "libppc_core.so"
    if not path.exists():
        raise ImportError(f"{path} has not been built. Run `tools/dev build ppc_wheel`.")
    library = kind(str(path))
    library.ppc_call.argtypes = ctypes.c_char_p, ctypes.c_char_p
    library.ppc_call.restype = ctypes.c_void_p
    library.ppc_free.argtypes = (ctypes.c_void_p,)
    library.ppc_free.restype = None
    return library


# A quick call keeps the interpreter's lock, which also keeps two threads out of one prover.
_QUICK, _LONG = _load(ctypes.PyDLL), _load(ctypes.CDLL)
_LONG_CALLS = frozenset(("compile", "load_plan", "save_plan", "simulate", "simulate_runs"))


def answer(name: str, /, **arguments: Any) -> dict[str, Any]:
    """Has `value` or `faults`. python/core defines the calls."""
    # Integers may be NumPy's or SymPy's, and a file's name in a message need not be UTF-8.
    text = json.dumps(arguments, ensure_ascii=False, default=operator.index)
    library = _LONG if name in _LONG_CALLS else _QUICK
    address = library.ppc_call(name.encode(), text.encode(errors="replace"))
    if not address:
        raise MemoryError
    try:
        return dict(json.loads(ctypes.string_at(address)))
    finally:
        _QUICK.ppc_free(address)
