"""Gets between a model and the modules that it calls, and names each call and operation.

A name holds the names of the calls around it, so it does not depend on what ran inside other calls.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from torch import nn
from torch.utils import checkpoint

from ppc._base.errors import Location
from ppc._base.layers import LIBRARY_FOLDERS

# The key of the call around it; a module's path, or a function and its line; and which time it is.
Key: TypeAlias = tuple[Any, ...]
_HOOK = "_compiled_call_impl"  # `__call__` prefers it to the module's hooks and its `forward`.


class Scope:
    """Names what happens directly inside one call."""

    __slots__ = ("_times", "key")

    def __init__(self, key: Key = ()) -> None:
        self.key = key
        self._times: dict[Any, int] = {}

    def next_key(self, what: Any) -> Key:
        time = self._times[what] = self._times.get(what, -1) + 1
        return self.key, what, time

    def next_operation(self, name: str) -> Key:
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
            frame = None if frame.f_code is _enter.__code__ else frame.f_back
        line = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
        return self.next_key((name, *line))


def location_of(key: Key) -> Location:
    if isinstance(key[1], str):
        return Location(f"`{key[1]}`" if key[1] else "the model")
    name, file, line = key[1]
    return Location(f"`{name}`", file, line)


def _enter(action: Callable[[], Any]) -> Any:
    return action()


def from_root(action: Callable[[], Any]) -> Any:
    """The lines of code that led here stay out of the names."""
    return _enter(action)


@contextmanager
def intercepting(modules: Mapping[str, nn.Module], handle: Callable[..., Any]) -> Iterator[None]:
    """A call of a module becomes `handle(path, module, call, *arguments, **keywords)`."""
    earlier = [(vars(module), vars(module).get(_HOOK)) for module in modules.values()]
    for path, module in modules.items():
        call = vars(module).get(_HOOK) or module._call_impl
        vars(module)[_HOOK] = partial(handle, path, module, call)
    try:
        yield
    finally:
        for attributes, hook in earlier:
            if hook is None:
                attributes.pop(_HOOK, None)
            else:
                attributes[_HOOK] = hook


@contextmanager
def without_checkpoints(
    applies: Callable[[], bool], note: Callable[[int], object]
) -> Iterator[None]:
    """Makes `torch.utils.checkpoint` call its function plainly. `note` hears 1 and then -1.

    The function would run again in the backward pass, where nothing stands in for other stages.
    """
    owner = checkpoint.CheckpointFunction
    outer, reentrant = vars(owner).get("apply"), owner.apply
    plain = checkpoint._checkpoint_without_reentrant_generator

    def around() -> Iterator[None]:
        note(1)
        try:
            yield
        finally:
            note(-1)

    def apply(function: Any, keeps_random_state: bool, *arguments: Any) -> Any:
        if not applies():
            return reentrant(function, keeps_random_state, *arguments)
        with contextmanager(around)():
            return function(*arguments)

    def generator(*arguments: Any, **keywords: Any) -> Any:
        return around() if applies() else plain(*arguments, **keywords)

    owner.apply = staticmethod(apply)
    checkpoint._checkpoint_without_reentrant_generator = generator
    try:
        yield
    finally:
        checkpoint._checkpoint_without_reentrant_generator = plain
        if outer is None:
            del owner.apply
        else:
            owner.apply = outer
