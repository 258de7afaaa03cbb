"""What carries a layer's collectives: the executor in a step, and nothing while it is captured."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from ppc._base.errors import PACKAGE_FOLDER, Error, Location
from ppc._base.layers import LIBRARY_FOLDERS
from ppc._spread.groups import Link

# Hears the kind of a call, what this member passes in, what it gets, and the root.
Listener = Callable[[str, Tensor, Tensor, int | None], None]
_WITHIN_A_LAYER = tuple(os.path.join(PACKAGE_FOLDER, each) for each in ("_spread", "_split"))


def calling_line() -> Location | None:
    """Of the layer's own code. Autograd's part of a backward pass has none."""
    frame = inspect.currentframe()
    while frame and (file := frame.f_code.co_filename).startswith((*LIBRARY_FOLDERS, "<")):
        if file.startswith(PACKAGE_FOLDER) and not file.startswith(_WITHIN_A_LAYER):
            return None
        frame = frame.f_back
    if frame is None or "contextlib" in frame.f_code.co_filename:
        return None
    return Location(f"`{frame.f_code.co_name}`", frame.f_code.co_filename, frame.f_lineno)


def at_calling_line(error: Error) -> Error:
    """The line is in the message too, since only that reaches the other ranks."""
    if error.code == "run-failed" or (line := calling_line()) is None:
        return error
    first = error.diagnostics[0]
    message = f"at {line.file}:{line.line}, {first.message}"
    return Error([replace(first, message=message, locations=(line,))])


class InStep:
    """It finds the executor's channel on first use, and names the line of a refused call."""

    def __init__(self, find: Callable[[], Link]) -> None:
        self._find = find

    def __getattr__(self, method: str) -> Callable[..., None]:
        run = getattr(self._find(), method)

        def call(*arguments: Any) -> None:
            try:
                run(*arguments)
            except Error as error:
                raise at_calling_line(error) from None

        setattr(self, method, call)
        return call


class Pretended:
    """As if every member had passed in what this one did."""

    def __init__(self, size: int, listener: Listener) -> None:
        self._size, self._listener = size, listener

    def all_reduce(self, values: Tensor, takes_largest: bool, /) -> None:
        self._listener("ALL_REDUCE", values, values, None)

    def broadcast(self, values: Tensor, root: int, /) -> None:
        self._listener("BROADCAST", values, values, root)

    def all_gather(self, whole: Tensor, part: Tensor, /) -> None:
        whole.view(self._size, part.numel()).copy_(part)
        self._listener("ALL_GATHER", part, whole, None)

    def reduce_scatter(self, part: Tensor, whole: Tensor, /) -> None:
        part.copy_(whole[: part.numel()])
        self._listener("REDUCE_SCATTER", whole, part, None)

    def all_to_all(
        self, received: Tensor, _: Sequence[int], sent: Tensor, __: Sequence[int], /
    ) -> None:
        # A sum stands for the data where the sizes may differ, so that the result depends on it.
        is_alike = self._size == 1 or not isinstance(sent, FakeTensor)
        received.copy_(sent if is_alike and received.numel() == sent.numel() else sent.sum())
        self._listener("ALL_TO_ALL", sent, received, None)
