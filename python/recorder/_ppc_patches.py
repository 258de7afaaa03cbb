"""Puts hooks into PyTorch, and remembers each one that it could not."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from _ppc_calls import tensors_in
from _ppc_log import describe


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Makes `owner.name(...)` call `around(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, hooked)


class Patches:
    def __init__(self, torch: Any) -> None:
        self.failures: list[str] = []
        self._torch = torch
        self._libraries: list[Any] = []  # A kernel lasts as long as its library.

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(f"the recorder could not hook {what}: {describe(error)}")

    def function(self, root: Any, path: str, around: Callable[..., Any]) -> None:
        """Wraps what a path such as "Work.wait" leads to."""
        with self.attempt(f"`{path}`"):
            *owners, name = path.split(".")
            wrap(functools.reduce(getattr, owners, root), name, around)

    def operator(self, space: str, name: str, around: Callable[..., Any]) -> None:
        """Makes the dispatcher call `around(operator, ...)` in place of the device's kernel."""
        with self.attempt(f"`{space}::{name}`"):
            operator = getattr(getattr(self._torch.ops, space), name).default
            if not any("Tensor" in str(each.type) for each in operator._schema.arguments):
                raise TypeError("it takes no tensor")
            library = self._torch.library.Library(space, "IMPL")
            self._libraries.append(library)
            library.impl(name, functools.partial(around, operator), "BackendSelect")

    def call_device_kernel(self, operator: Any, args: Any, kwargs: Any) -> Any:
        keys = self._torch._C.DispatchKey
        key = keys.CPU
        for tensor in tensors_in([*args, *kwargs.values()])[:1]:
            name = self._torch._C._dispatch_key_for_device(tensor.device.type)
            key = getattr(keys, ("Sparse" if tensor.is_sparse else "") + name)
        return operator.redispatch(self._torch._C.DispatchKeySet(key), *args, **kwargs)
