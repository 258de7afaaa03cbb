"""Works out from a trace what each layer leaves out, what it is sent, and what it sends."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from ppc._base.errors import bad_input
from ppc._split.cuts import Cut, Cuts, Mark
from ppc._split.interception import Key, location_of
from ppc._split.structures import Path, leaves
from ppc._split.tracing import RESULT, STORED, Event, Tracer, Value

INPUT: Key = ("input",)
ARGUMENT: Key = ("argument",)  # of the call before which the layer ends
_MODEL: Key = ((), "", 0)
_INTO_A_BLOCK = "move that code into a block, or into a module that runs before the first block"


class Stub(NamedTuple):
    outline: Any  # of the result
    stored: list[tuple[Path, nn.Module]]
    looks: bool


class Skip(NamedTuple):
    is_single: bool
    looks: bool
    answer: bool | None


@dataclass(eq=False)
class Route:
    """One layer's way through the model's `forward`. It holds no tensor."""

    start: Mark | None
    end: Mark | None
    modules: dict[str, nn.Module] = field(default_factory=dict)  # whose calls it must see
    opened: set[Key] = field(default_factory=set)  # Its own other calls run unobserved.
    stubs: dict[Key, Stub] = field(default_factory=dict)
    skipped: dict[Key, Skip] = field(default_factory=dict)
    takes: dict[Key, dict[Path, int]] = field(default_factory=dict)  # where its inputs belong
    in_functions: set[Key] = field(default_factory=set)  # of those, as in an `Event`
    sends: list[tuple[Key, Any] | torch.dtype] = field(default_factory=list)  # or else a zero
    keeps: dict[Key, list[Path]] = field(default_factory=dict)
    # Later layers rely on these, so this one checks them.
    places: dict[tuple[Key, Path], int] = field(default_factory=dict)  # that hold an output
    outlines: dict[Key, dict[Path, Any]] = field(default_factory=dict)
    answers: dict[Key, bool] = field(default_factory=dict)
    main_loss: tuple[Key, Path] | None = None
    # For the loss: the earlier operations on data that it needs, and the example's answers.
    needed_data: set[Key] = field(default_factory=set)
    data_answers: dict[Key, Any] = field(default_factory=dict)
    dtypes: list[torch.dtype] = field(default_factory=list)  # of its inputs
    given_fields: set[Path] = field(default_factory=set)  # the large ones that come with values
    sent_fields: set[Path] = field(default_factory=set)
    functions: set[str] = field(default_factory=set)  # Only their calls need a key.
    is_eager: bool = False  # It follows the inside of a compiled module.


@dataclass
class Span:
    """A layer's part of the trace."""

    start: Cut | None
    end: Cut | None
    inputs: list[Value | None]
    outputs: list[Value | None]
    zeros: list[torch.dtype] = field(default_factory=list)  # the type of an output that is None
    opens_hooked: bool = False  # whether the hooks of earlier layers have to run in it
    # Where later layers put outputs of this one. None is the call before which it ends.
    places: dict[tuple[Event | None, Path], Value] = field(default_factory=dict)

    @property
    def low(self) -> float:
        return self.start.time if self.start else 0

    @property
    def high(self) -> float:
        return self.end.time if self.end else math.inf


class Router:
    def __init__(
        self,
        tracer: Tracer,
        cuts: Cuts,
        results: list[Value],
        fields: dict[Path, Value],
        target_has_fields: bool,
    ) -> None:
        self.tracer, self.cuts = tracer, cuts
        self._fields, self._target_has_fields = fields, target_has_fields
        self._times = [each.time for each in cuts.between]
        self._events = {each.key: each for each in (*tracer.calls, *tracer.operations)}
        end = tracer.tick()
        for value in results:
            value.reads.append(end)
        for call in (each for each in tracer.calls if not self.is_cut(each)):
            for value in call.inputs.values():
                bisect.insort(value.reads, call.start)
        values = [each for each in tracer.values.values() if each.origin and each.reads]
        values = [
            each for each in values if self.layer_at(each.born) < self.layer_at(each.reads[-1])
        ]
        crossing = [[], *(self._crossing(cut, values) for cut in cuts.between), []]
        marks = [None, *cuts.between, None]
        self.spans = [
            Span(marks[at], marks[at + 1], crossing[at], crossing[at + 1])
            for at in range(len(marks) - 1)
        ]

    def layer_at(self, time: float) -> int:
        return bisect.bisect_right(self._times, time)

    def is_cut(self, call: Event) -> bool:
        return self.layer_at(call.start) != self.layer_at(call.end)

    @staticmethod
    def _crossing(cut: Cut, values: list[Value]) -> list[Value | None]:
        live = [each for each in values if each.born < cut.time <= each.reads[-1]]
        first = list(cut.event.inputs.values() if cut.is_before else cut.event.outputs.values())
        live.sort(key=lambda x: (first.index(x) if x in first else len(first), x.born))
        return [*live]

    def own_calls(self, span: Span) -> list[Event]:
        """The outermost that lie wholly in the layer."""
        events = self._visible(span, set())
        return [
            e
            for e, is_open in events
            if e.module is not None and not is_open and e.start >= span.low
        ]

    def operations(self, span: Span) -> list[Event]:
        operations = self.tracer.operations
        first, last = (
            bisect.bisect_left(operations, time, key=lambda each: each.start)
            for time in (span.low, span.high)
        )
        return operations[first:last]

    def _visible(
        self, span: Span, opened: set[Event], within: Event | None = None
    ) -> Iterator[tuple[Event, bool]]:
        """What the layer's run meets, and whether it goes inside. A call comes when it ends."""
        for event in (within or self.tracer.root).children:
            if event.start >= span.high:
                return
            is_open = event.module is not None and (
                event in opened
                or any(event.start < each < event.end for each in (span.low, span.high))
                or (event.end < span.low and _must_run(event, span.opens_hooked))
            )
            if is_open:
                yield from self._visible(span, opened, event)
            yield event, is_open

    def routes(self) -> list[Route]:
        for span in self.spans:
            span.places = {}
        routes: list[Route] = []
        for span in reversed(self.spans):
            routes.insert(0, self._route(span, set()))
            self._announce_places(span, routes[0])
        stubs = {key: each for route in routes for key, each in route.stubs.items()}
        answers = {
            key: x.answer for r in routes for key, x in r.skipped.items() if x.answer is not None
        }
        for span, route in zip(self.spans, routes, strict=True):
            own = (e for e, _ in self._visible(span, set()) if span.low <= e.end < span.high)
            for event in own:
                if event.key in stubs:
                    route.outlines[event.key] = dict(leaves(stubs[event.key].outline))
                if event.key in answers:
                    route.answers[event.key] = answers.pop(event.key)
            route.functions = _functions_in(route)
        for key in answers:
            _refuse_reading(key)
        return routes

    def _announce_places(self, span: Span, route: Route) -> None:
        """One tensor of the example may be two in another batch, as after `if rare: h = h * 2`."""
        for key, takes in route.takes.items():
            event = None if key is ARGUMENT else self._events[key]
            owner = self.spans[self.layer_at(event.end if event else span.low - 1)]
            for path, index in takes.items():
                value = span.inputs[index]
                assert value
                owner.places[event, path] = value

    def joined(self, spans: list[Span], routes: list[Route]) -> tuple[Span, Route] | None:
        """Neighbouring layers as one, which checks all that they did for later layers."""
        first, last = spans[0], spans[-1]
        hooked = any(each.opens_hooked for each in spans)
        span = Span(first.start, last.end, first.inputs, last.outputs, last.zeros, hooked)
        span.places = {
            (event, path): value
            for each in spans
            for (event, path), value in each.places.items()
            if value in span.outputs and (event or each is last)
        }
        inside = (x for x in self.tracer.calls if span.low <= x.start < span.high)
        route = self._route(span, set(filter(self.is_cut, inside)))
        checked = {(key, path) for x in routes for key, takes in x.takes.items() for path in takes}
        if any((key, path) not in checked for key, takes in route.takes.items() for path in takes):
            return None
        for each in routes:
            route.outlines |= each.outlines
            route.answers |= each.answers
        route.functions = _functions_in(route)
        return span, route

    def _route(self, span: Span, opened: set[Event]) -> Route:
        route = Route(span.start.mark if span.start else None, span.end.mark if span.end else None)
        route.dtypes = [each.tensor.dtype if each else torch.float32 for each in span.inputs]
        route.given_fields = self._fields_read_from(span.low)
        route.sent_fields = self._fields_read_from(span.high)
        if span.start and span.start.event.in_function:
            _refuse(
                span.start.event.key,
                "calls this block inside a custom autograd function",
                "call the function inside the block, or name larger blocks with blocks=",
            )
        for hook in (x for x in self.operations(span) if x.key and x.key[1][0] == "register_hook"):
            if any(each.reads[0] < span.low for each in hook.inputs.values()):
                _refuse(
                    hook.key,
                    "hooks the gradient of a tensor that earlier blocks have used",
                    "register the hook as soon as the tensor is made",
                )
        opened |= {each for event, _ in span.places if event for each in event.ancestors()}
        while hidden := self._hidden(span, opened):
            more = {each for value in hidden if value.origin for each in value.origin.ancestors()}
            if more <= opened:
                origin = hidden[0].origin
                around = (x.key for x in (origin, *origin.ancestors()) if x.key) if origin else ()
                _refuse(
                    next(iter(around), _MODEL),
                    "computes a tensor for a later block where ppc cannot "
                    "follow it, such as in TorchScript or through a view",
                    _INTO_A_BLOCK,
                )
            opened |= more
        places = self._note_events(span, opened, route)
        self._note_inputs(span, places, route)
        self._note_outputs(span, places, route)
        if span.end and span.end.event.module is not None:
            route.modules[span.end.event.path] = span.end.event.module
        if span.end is None:
            self._note_data(span, route)
        if span.end is None and self.cuts.main_loss:
            event, path = self.cuts.main_loss
            route.main_loss = event.key, path
            route.opened |= {each.key for each in event.ancestors()}
        return route

    def _note_data(self, span: Span, route: Route) -> None:
        waiting = [step for time, step in self.tracer.steps_read if time + 1 >= span.low]
        while waiting:
            if (step := waiting.pop()).key not in route.needed_data:
                route.needed_data.add(step.key)
                waiting += step.sources
        answers = self.tracer.data_answers.items()
        route.data_answers = {key: each for key, each in answers if key[0] in route.opened}

    def _fields_read_from(self, time: float) -> set[Path]:
        """The loss has the batch as its target, and needs nothing sent."""
        end = self._times[-1] if self._target_has_fields else math.inf
        reads = ((path, value.reads) for path, value in self._fields.items())
        return {path for path, times in reads if time == end or any(time <= t < end for t in times)}

    def _needed(self, span: Span) -> list[Value]:
        return [
            each
            for each in span.inputs
            if each and any(span.low <= time < span.high for time in each.reads)
        ]

    def _hidden(self, span: Span, opened: set[Event]) -> list[Value]:
        """The values that leave a call by another way than its result, and that the run needs."""
        visible = list(self._visible(span, opened))
        events = [event for event, _ in visible]
        shown = {value for each in visible for _, value in _shown_by(*each)}
        arguments = span.end.event.inputs.values() if span.end and span.end.is_before else ()
        wanted = [
            *(x for e in events if e.start < span.low for x in e.inputs.values()),
            *self._needed(span),
            *(x for x in span.outputs if x and x not in span.inputs and x not in arguments),
        ]
        return [each for each in wanted if each.origin and each not in shown]

    def _note_events(
        self, span: Span, opened: set[Event], route: Route
    ) -> dict[Value, list[tuple[Event, Path]]]:
        places: dict[Value, list[tuple[Event, Path]]] = {}
        for event, is_open in ((self.tracer.root, True), *self._visible(span, opened)):
            for path, value in _shown_by(event, is_open):
                places.setdefault(value, []).append((event, path))
            if event.module is not None:
                route.modules[event.path] = event.module
            if is_open:
                route.opened.add(event.key)
                route.is_eager |= _is_compiled(event.module)
                self._check_repeatable(event, span)
            elif event.end < span.low and event.module is not None:
                route.stubs[event.key] = self._stub(event)
            elif event.end < span.low:
                if event.answer is not None and (event.is_chance or type(event.answer) is not bool):
                    _refuse_reading(event.key, event.is_chance)
                route.skipped[event.key] = Skip(event.is_single, event.looks, event.answer)
        return places

    def _stub(self, call: Event) -> Stub:
        modules = self.tracer.modules
        stored = [(path, modules[path[1]]) for path in call.outputs if path[0] == STORED]
        return Stub(call.outline[RESULT], stored, call.looks)

    @staticmethod
    def _check_repeatable(call: Event, span: Span) -> None:
        key = call.key or _MODEL
        if any(each < span.low for each in call.draws):
            _refuse(
                key,
                "draws from Python's or NumPy's generator between blocks, and each stage "
                "would draw other numbers",
                f"draw them in the collator; or {_INTO_A_BLOCK}",
            )
        if call.module is not None and (
            call.module._backward_hooks or call.module._backward_pre_hooks
        ):
            _refuse(
                key,
                "has a backward hook on a module that no stage holds whole",
                "put the hook on a block or a parameter",
            )

    def _note_inputs(
        self, span: Span, places: dict[Value, list[tuple[Event, Path]]], route: Route
    ) -> None:
        """An argument of the layer's block is named so, which holds whatever came before."""
        arguments = span.start.event.inputs if span.start and span.start.is_before else {}
        checked = [each for each in span.places.values() if each in span.inputs]
        for value in (*self._needed(span), *checked):
            found = [(ARGUMENT, path) for path, each in arguments.items() if each is value]
            earlier = [each for each in places.get(value, ()) if each[0].end < span.low]
            for key, path in found or [(event.key, path) for event, path in earlier]:
                route.takes.setdefault(key, {})[path] = span.inputs.index(value)
            route.in_functions |= {event.key for event, _ in earlier if event.in_function}

    def _note_outputs(
        self, span: Span, places: dict[Value, list[tuple[Event, Path]]], route: Route
    ) -> None:
        arguments = span.end.event.inputs if span.end and span.end.is_before else {}
        by_argument = {value: path for path, value in arguments.items()}
        for index, value in enumerate(span.outputs):
            if value is None:
                route.sends.append(span.zeros[index])
            elif value in span.inputs:
                route.sends.append((INPUT, span.inputs.index(value)))
            else:
                event, path = (
                    (None, by_argument[value]) if value in by_argument else places[value][0]
                )
                key = event.key if event else ARGUMENT
                route.sends.append((key, path))
                route.keeps.setdefault(key, []).append(path)
        # It does not go into earlier blocks only to check what it passes on, such as router logits.
        taken = {span.inputs[index] for each in route.takes.values() for index in each.values()}
        for (event, path), value in span.places.items():
            key, index = event.key if event else ARGUMENT, span.outputs.index(value)
            if route.sends[index] != (key, path) and (value in taken or value not in span.inputs):
                route.places[key, path] = index
                route.keeps.setdefault(key, []).append(path)


def _functions_in(route: Route) -> set[str]:
    marked = (each[0] for each in (route.start, route.end, route.main_loss) if each)
    keys = (*marked, *route.skipped, *route.takes, *route.keeps, *route.answers)
    return {key[1][0] for key in keys if len(key) > 1 and not isinstance(key[1], str)}


def _shown_by(event: Event, is_open: bool) -> list[tuple[Path, Value]]:
    """An open call returns what was made inside it only if the run has met that."""
    return [each for each in event.outputs.items() if not is_open or each[1].born == event.end]


def _must_run(call: Event, hooked: bool) -> bool:
    """An integer in its result is likely a size, which a stub would not know."""
    assert call.module is not None
    if hooked and any(e._forward_hooks or e._forward_pre_hooks for e in call.module.modules()):
        return True
    return not call.looks and any(type(each) is int for _, each in leaves(call.outline))


def _is_compiled(module: nn.Module | None) -> bool:
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


def _refuse_reading(key: Key, is_chance: bool = False) -> NoReturn:
    if is_chance:
        _refuse(
            key,
            "decides by chance what to do between blocks, and each stage would decide otherwise",
            f"set layerdrop and the like to 0; or {_INTO_A_BLOCK}",
        )
    _refuse(
        key,
        "reads a number from a tensor between blocks, which later stages do not have",
        f"keep it a tensor; or {_INTO_A_BLOCK}",
    )


def _refuse(key: Key, what: str, remedy: str) -> NoReturn:
    raise bad_input(f"the model cannot be split, since it {what}", remedy, location_of(key))
