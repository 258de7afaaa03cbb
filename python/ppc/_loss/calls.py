"""Watches the calls of PyTorch's API that a loss makes, on fake tensors and on real ones alike.

That ties what was learned from the fake run to the real one: it shows that both compute the loss
in the same way, and finds the terms that have to be scaled apart.
"""

import inspect
import math
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import sympy
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ppc._base.expressions import Point
from ppc._base.layers import LIBRARY_FOLDERS
from ppc._state.objects import members

# Whether a loss makes these, or gets new tensors from them, depends on sizes, strides and devices.
_NO_CHANGE = {
    *("contiguous", "to", "cpu", "cuda", "broadcast_tensors", "expand", "expand_as"),
    *("squeeze", "unsqueeze", "view", "view_as", "reshape", "flatten"),
}
# A frozen model ends in one of these. Before that, it may take other paths on fake tensors.
_ENDS_OF_MODELS = ("linear", "layer_norm")
_WRITES = ("__setitem__", "__iand__", "__ior__", "__ixor__")

CallKey = tuple[int, Any, int]  # how its value came about, where it is written, and which time


class Lineage(NamedTuple):
    digest: int = 0  # of the calls that led to a tensor, with no regard to sizes and coefficients
    from_output: bool = False


def calling_frame() -> FrameType | None:
    """The user's innermost; none if the loss is PyTorch's own."""
    frame, inside = inspect.currentframe(), True
    while frame and inside and frame.f_code is not call_loss.__code__:
        inside = frame.f_code.co_filename.startswith((*LIBRARY_FOLDERS, "<frozen"))
        frame = frame.f_back if inside else frame
    return None if inside else frame


def call_loss(loss_fn: Callable[[Any, Any], Any], output: Any, target: Any, calls: "Calls") -> Any:
    for each in tensors_passed(output):
        calls.set_lineage(each, Lineage(from_output=True))
    with torch.compiler.set_stance("force_eager"), calls:
        return loss_fn(output, target)


def tensors_passed(output: Any) -> list[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        return [output]
    return [each for each in members([output]) if isinstance(each, torch.Tensor)]


def tensors_among(values: Any) -> Iterator[torch.Tensor]:
    """Faster than a pytree, which matters on every step."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_among(value)


def _constants_among(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _constants_among(value)
        elif isinstance(value, slice):
            yield from _constants_among((value.start, value.stop, value.step))
        elif hasattr(value, "tobytes"):  # NumPy's
            yield value.tobytes()
        else:
            yield value if isinstance(value, int | float | str | torch.SymInt) else None


def constants_agree(
    expected: Mapping[CallKey, Sequence[Any]], found: Mapping[CallKey, Sequence[Any]], point: Point
) -> bool:
    """Less those that `point` does not settle."""

    def at_point(value: Any) -> Any:
        if not isinstance(value, sympy.Basic):
            return value
        value = value.xreplace({x: point[x.name] for x in value.free_symbols if x.name in point})
        return float(value) if sympy.sympify(value).is_number else None

    def agree(one: Any, other: Any) -> bool:
        if isinstance(one, sympy.Basic) or isinstance(other, sympy.Basic):
            one, other = at_point(one), at_point(other)
            numbers = isinstance(one, int | float) and isinstance(other, int | float)
            return not numbers or math.isclose(one, other, rel_tol=1e-5)
        return one is None or one == other or (one != one and other != other)

    return all(
        all(map(agree, expected[key], values)) for key, values in found.items() if key in expected
    )


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(tensors_among((self.arguments, tuple(self.keywords.values()))))

    @property
    def constants(self) -> list[Any]:
        """Its plain numbers and strings, with None for each other argument."""
        return list(_constants_among((*self.arguments, *self.keywords.values())))

    def on(self, tensors: Sequence[torch.Tensor]) -> "Call":
        others = iter(tensors)
        given = tree_map_only(torch.Tensor, lambda _: next(others), (self.arguments, self.keywords))
        return Call(self.function, *given)

    def run(self) -> Any:
        return self.function(*self.arguments, **self.keywords)

    def outputs(self, result: Any) -> list[torch.Tensor]:
        is_assignment = getattr(self.function, "__name__", "") == "__setitem__"
        return list(tensors_among([self.arguments[0] if is_assignment else result]))


class Calls(TorchFunctionMode):
    """Keeps the calls in `keep`, notes the constants of those in `note`, and has those in
    `replace` return the number given there."""

    def __init__(
        self,
        keep: Collection[CallKey] = (),
        note: Collection[CallKey] = (),
        replace: Mapping[CallKey, float] | None = None,
    ) -> None:
        super().__init__()
        self.kept: dict[CallKey, Call] = {}
        self.constants: dict[CallKey, list[Any]] = {}
        self.outside: dict[int, torch.Tensor] = {}  # the tensors that no call made, by id
        self._keep, self._note, self._replace = keep, note, replace or {}
        self._lineages: dict[int, tuple[weakref.ref[torch.Tensor], Lineage]] = {}
        self._writes: dict[StorageWeakRef, Lineage] = {}  # by the memory that was written to
        self._times: Counter[tuple[int, Any]] = Counter()

    def lineage(self, tensor: Any) -> Lineage:
        if not isinstance(tensor, torch.Tensor):
            return Lineage()
        alive, own = self._lineages.get(id(tensor), (None, Lineage()))
        if alive is None or alive() is not tensor:
            self.outside[id(tensor)], own = tensor, Lineage()
        return self._writes.get(storage_of(tensor), own) if self._writes else own

    def set_lineage(self, tensor: torch.Tensor, lineage: Lineage) -> None:
        self._lineages[id(tensor)] = weakref.ref(tensor), lineage

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        call = Call(function, arguments, keywords or {})
        name, tensors = getattr(function, "__name__", ""), call.tensors
        origins = tuple(map(self.lineage, tensors))
        lineage = _joined((name, call.keywords.get("reduction")), origins)
        if name in _ENDS_OF_MODELS and not lineage.from_output:
            lineage = Lineage(hash(name))
        frame = calling_frame()
        site = lineage.digest, frame and (frame.f_code, frame.f_lasti)
        key = (*site, self._times[site])
        self._times[site] += 1
        result = self.make(key, call)
        if tensors and (name in _WRITES or (name.endswith("_") and not name.endswith("__"))):
            self._writes[storage_of(tensors[0])] = lineage
        for index, each in enumerate(tensors_among([result])):
            if all(each is not given for given in tensors):
                self.set_lineage(each, origins[index] if name in _NO_CHANGE else lineage)
        return result

    def make(self, key: CallKey, call: Call) -> Any:
        if key in self._keep:  # Copies, since the loss may go on to write to them.
            self.kept[key] = call.on([each.clone() for each in call.tensors])
        if key in self._note:
            self.constants[key] = call.constants
        result = call.run()
        return torch.full_like(result, self._replace[key]) if key in self._replace else result


def _joined(what: Any, origins: tuple[Lineage, ...]) -> Lineage:
    return Lineage(hash((what, origins)), any(each.from_output for each in origins))


def storage_of(tensor: torch.Tensor) -> Any:
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else None


@dataclass(frozen=True)
class Tail:
    """The last calls of a loss, which add up terms of different scales.

    Each tensor that a call takes is a term, given by its index; the result of an earlier call,
    given by its key and place; or a constant, given as None.
    """

    calls: Mapping[CallKey, Sequence[int | tuple[CallKey, int] | None]]  # in order
    result: tuple[CallKey, int]

    def run(self, kept: Mapping[CallKey, Call], factors: Sequence[float]) -> torch.Tensor:
        """Makes the calls again, with each term multiplied by its factor."""
        results: dict[CallKey, list[torch.Tensor]] = {}
        for key, roles in self.calls.items():
            tensors = [
                scaled(tensor, factors[role])
                if isinstance(role, int)
                else (results[role[0]][role[1]] if role else tensor).clone()
                for tensor, role in zip(kept[key].tensors, roles, strict=True)
            ]
            call = kept[key].on(tensors)
            results[key] = call.outputs(call.run())
        return results[self.result[0]][self.result[1]]


def scaled(term: torch.Tensor, factor: float) -> torch.Tensor:
    """A term that counts for nothing may well be 0 / 0, and so may its gradient."""
    return term * factor if factor else torch.zeros_like(term)
