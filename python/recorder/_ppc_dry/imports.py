"""Runs a callback as soon as a module is loaded, before anyone can import names from it."""

import sys
from collections.abc import Callable
from typing import Any

_waiting: dict[str, list[Callable[[Any], object]]] = {}


def after_import(name: str, callback: Callable[[Any], object]) -> None:
    """Calls `callback(module)` once that module is executed, or now if it is loaded."""
    if name not in _waiting and sys.modules.get(name) is not None:
        callback(sys.modules[name])
    else:
        _waiting.setdefault(name, []).append(callback)


class _Loader:
    """Stands in for a module's own loader until the module is executed."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in _waiting.pop(name, ()):
            callback(sys.modules.get(name, module))  # A lazy package replaces itself there.


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()  # Another finder may ask all the others, too.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            specs = (each.find_spec(name, path, target) for each in finders)
            spec: Any = next(filter(None, specs), None)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)
        return spec


sys.meta_path.insert(0, _Finder())
