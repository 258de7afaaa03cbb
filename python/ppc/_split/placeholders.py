"""Stands for a tensor that another layer computes. It has a type, and refuses to give values.

Even its type is worked out only if the model asks for it, and is then remembered for other runs.
"""

import contextvars
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from ppc._base.errors import bad_input
from ppc._fakes.labels import digest
from ppc._split import functions, hollow
from ppc._split.quick_fakes import active_fake_mode, fake
from ppc._split.structures import Path, leaves, mapped, substituted

_MOST_REMEMBERED = 8192


class Kind(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or tensor.is_meta  # as are those of other ranks


class Kinds:
    """Works out types for one run of a layer. `remembered` outlasts the run."""

    def __init__(self, device: torch.device, remembered: dict[Any, Any]) -> None:
        self.device = device
        self.received: set[int] = set()  # the ids of the tensors that came from other layers
        self.is_busy = False
        self._remembered = remembered

    def is_data(self, tensor: torch.Tensor) -> bool:
        return not (
            isinstance(tensor, Placeholder) or is_weight(tensor) or id(tensor) in self.received
        )

    def of(self, tensor: torch.Tensor) -> Kind:
        if isinstance(tensor, Placeholder):
            return tensor.kind()
        return Kind(tensor.shape, tensor.dtype, self.device if is_weight(tensor) else tensor.device)

    def result_of(self, origin: "Origin") -> Any:
        """In a tuple, with its tensors as types. It does not recurse, since chains may be long."""
        waiting = [origin]
        with torch._C.DisableTorchFunction():
            while waiting:
                last = waiting[-1]
                given = (each for _, each in leaves(last.given) if isinstance(each, Placeholder))
                if unknown := [each.origin for each in given if each.is_unknown()]:
                    waiting += unknown
                elif waiting.pop().result is None:
                    last.result = self._recall(last)
        return origin.result

    def _recall(self, origin: "Origin") -> Any:
        if mode := active_fake_mode():  # Its sizes may be symbolic.
            return self._work_out(origin, mode)
        kind = self.device.type
        precision = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        given = (self._outline(each, origin.looks) for _, each in leaves(origin.given))
        key = origin.name, precision, *origin.given[1], *given
        if key not in self._remembered:
            if len(self._remembered) > _MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = self._for_any_values(origin)
        return self._remembered[key]

    def _for_any_values(self, origin: "Origin") -> Any:
        result = self._work_out(origin, None)
        for between in hollow.OTHER_RANGES if origin.looks else ():
            try:
                other = self._work_out(origin, None, between)
            except Exception:  # These values do not suit it.
                continue
            if _kinds_in(other) != _kinds_in(result):
                raise bad_input(
                    "the model's forward asks for a size that depends on the values of a tensor, "
                    "which only another layer has",
                    "move that code into a block",
                )
        return result

    def _outline(self, value: Any, with_values: bool) -> Any:
        if isinstance(value, slice):
            return tuple(self._outline(x, True) for x in (value.start, value.stop, value.step))
        if not isinstance(value, torch.Tensor):
            is_plain = isinstance(value, int | float | str | torch.dtype | torch.device)
            return (type(value), value) if is_plain else type(value)
        if with_values and self.is_data(value) and not isinstance(value, FakeTensor):
            return self.of(value), digest(value.cpu())
        return self.of(value)

    def _work_out(self, origin: "Origin", mode: Any, between: tuple[int, int] = hollow.UNIT) -> Any:
        def ghost(path: Path, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if self.is_data(value) and (mode or not isinstance(value, FakeTensor)):
                return value.detach().clone()
            return fake(*self.of(value))

        def kind(path: Path, value: Any) -> Any:
            return _Typed(self.of(value)) if isinstance(value, torch.Tensor) else value

        self.is_busy = True
        try:
            with ExitStack() as stack:
                for each in (_disable_current_modes(), torch.no_grad()):
                    stack.enter_context(each)
                stack.enter_context(mode or hollow.made_up_values(self.device, between))
                arguments, keywords = mapped(origin.given, ghost)
                # In a context of its own, so that hooks do not collect what it makes.
                result = contextvars.Context().run(origin.function, *arguments, **keywords)
                return (mapped(result, kind),)
        finally:
            self.is_busy = False


class _Typed:
    """A leaf, which a `Kind` is not."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind


def _kinds_in(result: Any) -> list[Kind]:
    return [each.kind for _, each in leaves(result) if isinstance(each, _Typed)]


class Origin:
    """A call or an operation that the layer leaves out. `looks` is as in an `Event`."""

    __slots__ = ("function", "given", "kinds", "looks", "name", "result")

    def __init__(
        self, kinds: Kinds, name: Any, function: Callable[..., Any], given: Any, looks: bool
    ) -> None:
        self.kinds, self.name, self.function, self.looks = kinds, name, function, looks
        self.given = given  # its arguments and keywords
        self.result: Any = None

    def placeholders(self) -> Any:
        """Its result, where the form of that is not known beforehand."""

        def make(path: Path, leaf: Any) -> Any:
            if isinstance(leaf, _Typed):
                return Placeholder.of_kind(leaf.kind)
            return leaf if leaf is None else refuse()

        return mapped(self.kinds.result_of(self)[0], make)


def refuse() -> NoReturn:
    raise bad_input(
        "the model's forward uses a tensor that another layer computes, which it did not use for "
        "the example, so it was not sent",
        "give an example that takes this branch; or move the branch into a block",
    )


class Placeholder(torch.Tensor):
    origin: Origin
    path: Path
    known: Kind | None = None
    received: torch.Tensor | None = None  # It stands for this one, from the layer's start.

    @classmethod
    def make(cls) -> "Placeholder":
        made: Placeholder = torch.Tensor._make_wrapper_subclass(cls, (0,))
        return made

    @classmethod
    def of_kind(cls, kind: Kind) -> "Placeholder":
        made = cls.make()
        made.known = kind
        return made

    @classmethod
    def of_origin(cls, origin: Origin, path: Path) -> "Placeholder":
        made = cls.make()
        made.origin, made.path = origin, path
        return made

    def is_unknown(self) -> bool:
        return self.known is None and self.received is None and self.origin.result is None

    def kind(self) -> Kind:
        if self.received is not None:
            return Kind(self.received.shape, self.received.dtype, self.received.device)
        if self.known is None:
            found = dict(leaves(self.origin.kinds.result_of(self.origin)[0])).get(self.path)
            self.known = found.kind if isinstance(found, _Typed) else refuse()
        return self.known

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, name = keywords or {}, functions.name_of(function)
        if name in ("__repr__", "__format__") and arguments[0].received is None:
            return "<a tensor of another layer>"
        position = functions.taken_by_type(name)
        describes = functions.describes(name, arguments, keywords)
        arguments = tuple(
            substituted(each, _by_type if describes or at == position else by_value)
            for at, each in enumerate(arguments)
        )
        return function(*arguments, **substituted(dict(keywords), by_value))

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **keywords: Any) -> Any:
        refuse()


def stand_in(kind: Kind) -> torch.Tensor:
    """It takes no memory, and serves where only a type is read."""
    with torch._C.DisableTorchFunction():
        return torch.empty_strided(
            kind.shape, [0] * len(kind.shape), dtype=kind.dtype, device=kind.device
        )


def _by_type(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, Placeholder):
        return tensor
    return stand_in(tensor.kind()) if tensor.received is None else tensor.received


def by_value(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, Placeholder):
        return tensor
    if tensor.received is None:
        refuse()
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    if in_function and tensor.received.requires_grad:
        raise bad_input(
            "the model's forward gives a custom autograd function a tensor of another layer, "
            "whose gradient would be lost",
            "pass it `tensor.clone()`; or call the function inside a block",
        )
    return tensor.received
