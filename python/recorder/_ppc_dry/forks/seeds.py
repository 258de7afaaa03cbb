"""Gives each child its own random numbers, unless an import chose the seed."""

import functools
import sys
from typing import Any

from _ppc_dry.imports import after_import


class Seeds:
    def __init__(self) -> None:
        self._seeded: set[str] = set()
        self._originals: dict[Any, Any] = {}
        self._torch_seed: int | None = None
        self._python_state: Any = None
        self._has_forked = False
        after_import("random", self._watch)
        after_import("numpy.random", self._watch)
        after_import("torch", self._note_torch_seed)

    def _watch(self, module: Any) -> None:
        if self._has_forked:
            return
        original = self._originals[module] = module.seed

        @functools.wraps(original)
        def seed(*args: Any, **kwargs: Any) -> Any:
            self._seeded.add(module.__name__)
            return original(*args, **kwargs)

        module.seed = seed

    def _note_torch_seed(self, torch: Any) -> None:
        self._torch_seed = torch.default_generator.initial_seed()

    def before_forks(self) -> None:
        self._has_forked = True
        for module, original in self._originals.items():
            module.seed = original
        if "random" in self._seeded:
            self._python_state = sys.modules["random"].getstate()

    def after_fork(self) -> None:
        if self._python_state is not None:  # Python reseeds it in every child.
            sys.modules["random"].setstate(self._python_state)
        numpy_random = sys.modules.get("numpy.random")
        if numpy_random in self._originals and "numpy.random" not in self._seeded:
            self._originals[numpy_random]()
        generator = getattr(sys.modules.get("torch"), "default_generator", None)
        if generator is not None and self._torch_seed in (None, generator.initial_seed()):
            generator.seed()
