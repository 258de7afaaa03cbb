"""Runs the unsplit model once, and follows where each tensor comes from and where it is read.

A tensor that follows from the batch alone is *data*, and each layer computes it again for itself.
Any other is a `Value`, which one layer computes and sends to those that read it.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ppc._fakes.labels import storage_of
from ppc._fakes.stand_ins import StandIns
from ppc._split import functions
from ppc._split.hollow import SMALL, MadeUpValues, is_continuous
from ppc._split.interception import Key, Scope, intercepting, without_checkpoints
from ppc._split.placeholders import Placeholder
from ppc._split.structures import Path, leaves, mapped, operands_in
from ppc._state import generators

RESULT, TARGET, BASE, STORED = "result", "target", "base", "stored"  # how paths start
CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_SAMPLE = 4096  # of a tensor's elements, for its label


class Version(NamedTuple):
    time: int
    label: int  # Equal labels mean that two tensors were computed in the same way.
    requires_grad: bool
    event: "Event | None"


@dataclass(eq=False)
class Value:
    tensor: torch.Tensor
    versions: list[Version]
    fields: frozenset[Any]  # of the batch, which it follows from
    reads: list[int] = field(default_factory=list)  # the times

    @property
    def born(self) -> int:
        return self.versions[0].time

    @property
    def origin(self) -> "Event | None":
        """None for a field of the batch."""
        return self.versions[0].event

    def at(self, time: int) -> Version:
        return next(each for each in reversed(self.versions) if each.time < time)


class Argument:
    """In an outline: the module returns what it was given there. It must stay a leaf."""

    def __init__(self, path: Path) -> None:
        self.path = path


@dataclass(eq=False)
class Event:
    """A call of a module that has tensors, or an operation on more than data."""

    key: Key
    parent: "Event | None"
    start: int
    end: int
    module: nn.Module | None = None
    children: list["Event"] = field(default_factory=list)
    inputs: dict[Path, Value] = field(default_factory=dict)
    outputs: dict[Path, Value] = field(default_factory=dict)
    sources: list["Event"] = field(default_factory=list)  # that last wrote its inputs
    uses: list[torch.Tensor] = field(default_factory=list)  # the model's own tensors
    changes: list[torch.Tensor] = field(default_factory=list)
    form: int = 0  # a hash of what it does, and of its types
    looks: bool = False  # Its types may depend on the values of its arguments.
    is_single: bool = False  # An operation that returns one tensor.
    answer: Any = None  # What an operation tells Python about a value.
    is_chance: bool = False  # Its result follows from random numbers, and from no weight.
    in_function: bool = False  # inside a custom autograd function
    outline: Any = None  # What a call returns and stores, with `torch.Tensor` for each new tensor.
    draws: list[int] = field(default_factory=list)  # when its own code drew in Python or NumPy
    is_checkpointed: bool = False
    shares_objects: bool = False  # It may write to something that it did not make.

    @property
    def path(self) -> str:
        return str(self.key[1])

    def ancestors(self) -> Iterator["Event"]:
        event = self.parent
        while event:
            yield event
            event = event.parent


@dataclass(eq=False)
class Step:
    """An operation on data alone."""

    key: Key
    sources: list["Step"]


class _Data(NamedTuple):
    tensor: torch.Tensor
    fields: frozenset[Any]
    step: Step | None = None
    born: int = -1


def has_tensors(module: nn.Module) -> bool:
    return any(True for each in module.modules() for _ in (*each._parameters, *each._buffers))


class Tracer(TorchFunctionMode):
    def __init__(
        self,
        modules: dict[str, nn.Module],
        stand_ins: StandIns,
        made_up: MadeUpValues,
        own: set[int],
        sources: list[Any],
    ) -> None:
        """`own` has the ids of the model's parameters and buffers, and `sources` its generators."""
        super().__init__()
        self.root = Event((), None, -1, -1)
        self.operations: list[Event] = []
        self.calls: list[Event] = []
        self.values: dict[int, Value] = {}  # by the id of the tensor
        self.touched: set[Any] = set()  # the fields that the model looks at
        self.steps_read: list[tuple[int, Step]] = []  # with the time of the event before
        self.data_answers: dict[Key, Any] = {}  # what operations on data told Python
        self.draws: list[int] = []  # when it drew from any generator
        self.hooked = False
        self.time = 0
        self.modules, self._made_up = modules, made_up
        pairs = zip(stand_ins.tensors, stand_ins.originals, strict=True)
        self._weights = {id(made): original for made, original in pairs if id(original) in own}
        others = (each for each in stand_ins.tensors if id(each) not in self._weights)
        self._data = {id(each): _Data(each, frozenset()) for each in others}
        self._by_storage: dict[int, list[Value]] = defaultdict(list)
        self._scope, self._event = Scope(), self.root
        self._in_function: list[Value] = []  # They get their history when it returns.
        self._checkpoints = self._draws_noted = 0
        self._generators = [(x, pickle.dumps(generators.state_of(x))) for x in sources]

    @contextmanager
    def tracing(self) -> Iterator[None]:
        def note(change: int) -> None:
            self._checkpoints += change

        with intercepting(self.modules, self._call), without_checkpoints(lambda: True, note), self:
            yield

    def add_data(self, tensor: torch.Tensor, name: Any) -> None:
        self._data[id(tensor)] = _Data(tensor, frozenset([name]))

    def add_value(
        self,
        tensor: torch.Tensor,
        label: int,
        fields: frozenset[Any] = frozenset(),
        event: Event | None = None,
    ) -> Value:
        first = Version(self.time if event else -1, label, tensor.requires_grad, event)
        value = self.values[id(tensor)] = Value(tensor, [first], fields)
        self._by_storage[storage_of(tensor)].append(value)
        if event and event.in_function:
            self._in_function.append(value)
        return value

    def tick(self) -> int:
        """Odd times are left for the cuts that follow an event."""
        if self._made_up.draws > self._draws_noted:
            self._draws_noted = self._made_up.draws
            self.draws.append(self.time + 1)
        while self._in_function and torch._C._is_fwd_grad_enabled():
            value = self._in_function.pop()
            needs_gradient = value.tensor.requires_grad
            value.versions[-1] = value.versions[-1]._replace(requires_grad=needs_gradient)
        self.time += 2
        return self.time

    def label(self, value: Any) -> int:
        if isinstance(value, tuple | list):
            return hash(tuple(map(self.label, value)))
        if isinstance(value, slice):
            return self.label((value.start, value.stop, value.step))
        if not isinstance(value, torch.Tensor):
            return hash(repr(value) if isinstance(value, CONSTANTS) else type(value))
        if known := self.value_of(value):
            return known.versions[-1].label
        if id(value) in self._weights:
            return id(self._weights[id(value)])
        is_unknown = isinstance(value, FakeTensor | Placeholder) or value.layout != torch.strided
        if is_unknown or (is_continuous(value) and value.numel() > SMALL):
            return hash((value.shape, value.dtype))
        with _disable_current_modes():
            step = 1 + 2 * (value.numel() // (2 * _SAMPLE))
            sample = value.take(torch.arange(0, value.numel(), step, device=value.device))
            return hash((value.shape, value.dtype, value._version, repr(sample.tolist())))

    def value_of(self, tensor: Any) -> Value | None:
        if not isinstance(tensor, torch.Tensor) or isinstance(tensor, Placeholder):
            return None
        if id(tensor) in self.values or id(tensor) in self._weights:
            return self.values.get(id(tensor))
        if isinstance(tensor, FakeTensor):
            if id(tensor) in self._data:
                return None
            # Compiled code made it, presumably from what came just before.
            time = self.tick()
            unseen = Event((), self._event, time, time, sources=self.operations[-1:])
            return self.add_value(tensor, _form(tensor), frozenset(), unseen)
        # A view of data that has been written to since. No event has it among its outputs.
        others = self._by_storage.get(storage_of(tensor), ())
        for other in (each for each in others if len(each.versions) > 1):
            value = self.values[id(tensor)] = Value(tensor, other.versions[1:], other.fields)
            return value
        return None

    def _fields_of(self, tensors: list[torch.Tensor]) -> frozenset[Any]:
        known = (self.values.get(id(each)) for each in tensors)
        data = (self._data[id(each)].fields for each in tensors if id(each) in self._data)
        return frozenset().union(*(each.fields for each in known if each), *data)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        name = functions.name_of(function)
        if functions.describes(name, arguments, keywords):
            if name != "__get__" or functions.attribute_of(function) == "shape":
                self.touched |= self._fields_of(operands_in(arguments))
            return function(*arguments, **keywords)
        key, made_up = self._scope.next_operation(name), self._made_up
        operands = functions.read_by(name, arguments, keywords)
        inputs = {
            (at,): found for at, each in enumerate(operands) if (found := self.value_of(each))
        }
        uses = [self._weights[id(each)] for each in operands if id(each) in self._weights]
        fields = self._fields_of(operands)
        self.touched |= fields
        versions = [each._version for each in operands]
        label = self._label_of(name, arguments, keywords) if inputs or uses else 0
        draws, looks = made_up.draws, made_up.looks
        result = function(*arguments, **keywords)
        self._event.looks |= made_up.looks > looks or name in ("tolist", "numpy")
        steps = [x.step for each in operands if (x := self._data.get(id(each))) and x.step]
        self.steps_read += [(self.time, each) for each in steps]
        written = [e for e, old in zip(operands, versions, strict=True) if e._version != old]
        if not (inputs or uses or made_up.draws > draws or functions.may_draw(name)):
            self._note_data(Step(key, steps), result, written, fields)
            return result
        time = self.tick()
        event = Event(key, self._event, time, time, inputs=inputs, uses=uses)
        event.looks, event.in_function = made_up.looks > looks, not torch._C._is_fwd_grad_enabled()
        event.sources = _writers(inputs.values())
        event.is_chance = not uses and all(each.is_chance for each in event.sources)
        event.is_chance &= made_up.draws > draws or bool(event.sources)
        if name in ("lt", "__lt__") and _is_never_below(event, arguments):
            event.is_chance = False
        event.form = hash((name, _form((arguments, tuple(keywords.items())))))
        self.hooked |= name == "register_hook"
        for value in inputs.values():
            value.reads.append(time)
        self._event.children.append(event)
        self.operations.append(event)
        label = label or self._label_of(name, arguments, keywords)
        for tensor in written:
            self._write(event, tensor, label, fields)
        return self._return(event, name, result, written, label, fields)

    def _note_data(
        self, step: Step, result: Any, written: list[torch.Tensor], fields: frozenset[Any]
    ) -> None:
        made = operands_in([result])
        if not made and result is not None:
            self.data_answers[step.key] = result
        written = [*written, *(x._base for x in written if x._base is not None)]
        born = {id(x): self._data[id(x)].born if id(x) in self._data else -1 for x in written}
        for call in (self._event, *self._event.ancestors()) if written else ():
            call.shares_objects |= min(born.values()) < call.start
        for each in (*made, *written):
            known = fields | self._fields_of([each])
            self._data[id(each)] = _Data(each, known, step, born.get(id(each), self.time))

    def _label_of(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> int:
        position = functions.taken_by_type(name)
        parts = [
            _form(each) if at == position else self.label(each) for at, each in enumerate(arguments)
        ]
        return hash((name, torch.is_grad_enabled(), *parts, self.label(tuple(keywords.items()))))

    def _write(
        self, event: Event, tensor: torch.Tensor, label: int, fields: frozenset[Any]
    ) -> None:
        for role, each in ((TARGET, tensor), (BASE, tensor._base)):
            if id(each) in self._weights:
                event.changes.append(self._weights[id(each)])
            elif each is not None and id(each) not in self.values:
                event.outputs[role,] = self.add_value(each, hash(role), fields, event)
        for value in self._by_storage[storage_of(tensor)]:
            earlier = 0 if value.tensor is tensor else value.versions[-1].label
            version = hash((label, earlier)), value.tensor.requires_grad, event
            value.versions.append(Version(event.start, *version))
            value.fields |= fields

    def _return(
        self,
        event: Event,
        name: str,
        result: Any,
        written: list[torch.Tensor],
        label: int,
        fields: frozenset[Any],
    ) -> Any:
        def own(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                is_answer = leaf is not None and name not in functions.ANNOTATING
                event.answer = leaf if is_answer else event.answer
                return leaf
            if any(leaf is each for each in written) or name.endswith("_") != name.endswith("__"):
                return leaf
            leaf = self._distinct(leaf)
            event.outputs[path] = self.add_value(leaf, hash((label, path)), fields, event)
            return leaf

        event.is_single = isinstance(result, torch.Tensor)
        if isinstance(result, torch.Tensor | tuple | list):
            return mapped(result, own, (RESULT,))
        return own((RESULT,), result)

    def _distinct(self, tensor: torch.Tensor) -> torch.Tensor:
        """`x.to(dtype)` or a dropout may return x itself in this run, and not in another."""
        if any(id(tensor) in each for each in (self.values, self._weights, self._data)):
            with torch.enable_grad():
                return tensor.view_as(tensor) if tensor.layout == torch.strided else tensor.clone()
        return tensor

    def _call(self, path: str, module: nn.Module, call: Any, /, *given: Any, **named: Any) -> Any:
        outer, scope = self._event, self._scope
        self._note_draws()
        event = Event(scope.next_key(path), outer, self.tick(), -1, module)
        event.is_checkpointed = self._checkpoints > 0
        event.in_function = not torch._C._is_fwd_grad_enabled()
        arguments = dict(leaves((given, named)))
        with torch._C.DisableTorchFunction():
            event.inputs = {at: x for at, each in arguments.items() if (x := self.value_of(each))}
        event.sources = _writers(event.inputs.values())
        event.shares_objects = not _is_immutable((*given, *named.values()))
        outer.children.append(event)
        self.calls.append(event)
        self._event, self._scope = event, Scope(event.key)
        try:
            result = call(*given, **named)
            self._note_draws()
        finally:
            self._event, self._scope = outer, scope
            event.end = self.tick()
        outer.looks |= event.looks
        with torch._C.DisableTorchFunction():
            return self._leave(event, arguments, result)

    def _leave(self, event: Event, arguments: dict[Path, Any], result: Any) -> Any:
        given = {id(each): at for at, each in arguments.items() if not isinstance(each, CONSTANTS)}
        replaced: dict[Path, torch.Tensor] = {}

        def outline(path: Path, leaf: Any) -> Any:
            value = self.value_of(leaf)
            if id(leaf) in given and not value:
                return Argument(given[id(leaf)])
            if not isinstance(leaf, torch.Tensor) or isinstance(leaf, Placeholder):
                return leaf if isinstance(leaf, CONSTANTS) else object
            if value is None or value.born < event.start:
                replaced[path], value = self._passed_on(event, leaf)
            event.outputs[path] = value
            return torch.Tensor

        event.outline = {RESULT: mapped(result, outline, (RESULT,)), STORED: {}}
        self._note_stored(event)
        if not replaced:
            return result
        return mapped(result, lambda path, leaf: replaced.get(path, leaf), (RESULT,))

    def _passed_on(self, call: Event, tensor: torch.Tensor) -> tuple[torch.Tensor, Value]:
        """Whatever a module returns is its own work, since another layer does not run it."""
        earlier = self.value_of(tensor)
        last = Event((), call, call.end, call.end)
        if earlier:
            earlier.reads.append(call.end)
            last.sources = _writers([earlier])
        last.uses = [self._weights[id(tensor)]] if id(tensor) in self._weights else []
        self.operations.append(last)
        label, fields = self.label(tensor), self._fields_of([tensor])
        alias = self._distinct(tensor)
        return alias, self.add_value(alias, label, fields, last)

    def _note_stored(self, event: Event) -> None:
        """As in `self.aux_loss = ...`, which the model's `forward` collects later."""
        assert event.module is not None
        found = {
            (STORED, event.path, name): value
            for name, each in vars(event.module).items()
            if isinstance(each, torch.Tensor) and (value := self.value_of(each))
            if value.born > event.start
        }
        for child in (each for each in event.children if each.module is not None):
            found |= {at: each for at, each in child.outputs.items() if at[0] == STORED}
        event.outputs |= found

    def _note_draws(self) -> None:
        """The generators are put back, so that a module draws the same whatever ran before it."""
        for generator, state in self._generators:
            if pickle.dumps(generators.state_of(generator)) != state:
                self._event.draws.append(self.time + 1)
                self.draws.append(self.time + 1)
                generators.set_state(generator, pickle.loads(state))


def _writers(values: Iterable[Value]) -> list[Event]:
    return [event for each in values if (event := each.versions[-1].event)]


def _is_never_below(event: Event, arguments: tuple[Any, ...]) -> bool:
    """As in `torch.rand(()) < self.layerdrop`, with that turned off."""
    is_uniform = [each.key[1:2] and each.key[1][0] for each in event.sources] == ["rand"]
    return is_uniform and isinstance(arguments[-1], int | float) and arguments[-1] <= 0


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, (torch.Tensor, *CONSTANTS))


def _form(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return hash((value.shape, value.dtype))
    if isinstance(value, tuple | list):
        return hash(tuple(map(_form, value)))
    if isinstance(value, slice):
        return _form((value.start, value.stop, value.step))
    return hash(repr(value) if isinstance(value, CONSTANTS) else type(value))
