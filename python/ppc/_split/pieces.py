"""The layers of a split model, and its loss."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ppc._base.capturing import is_capturing
from ppc._base.errors import Diagnostic, Error
from ppc._base.layers import OwnLoss, Piece, reset_method, split_metrics
from ppc._split import hugging_face
from ppc._split.placeholders import Kind, Kinds, Placeholder
from ppc._split.program import Fields, Program
from ppc._split.routes import Route
from ppc._split.running import Run
from ppc._split.structures import Path, leaves, mapped

Passed = dict[str, Any]  # the tensors that cross a cut, and then the fields of the batch
Modes = tuple[bool, ...]
_NAME = "passed{}"
_FEW_ANSWERS = 4  # With more, code that runs on fake tensors has too many ways to go.
_WIDENED = (torch.int8, torch.int16)


def modes_of(modules: list[Any]) -> Modes:
    return tuple(each.training for each in modules)


@dataclass
class Shared:
    """What all the layers of one split have in common."""

    program: Program
    around: list[Any]  # the model, and its other modules that span layers
    routes: dict[Modes, list[Route] | Diagnostic]  # by their modes
    large_fields: set[Path]
    writes_data: bool
    remembered: dict[Any, Any] = field(default_factory=dict)
    # What a layer runs in its stage instead of its own route. None if a neighbour does its work.
    joined: dict[Route, Route | None] = field(default_factory=dict)

    @functools.cached_property
    def initializers(self) -> dict[nn.Module, Any]:
        return hugging_face.initializers(self.program.model)

    def route(self, index: int) -> Route:
        modes = modes_of(self.around)
        routes = self.routes.get(modes) or self.routes[modes[:1] * len(modes)]
        if isinstance(routes, Diagnostic):
            raise Error([routes])
        return routes[index]

    def route_in_stage(self, index: int) -> Route | None:
        route = self.route(index)
        return route if is_capturing() else self.joined.get(route, route)

    def begin(self, route: Route, passed: Passed, fields: Fields) -> tuple[Run, Fields]:
        inputs = [_unpacked(passed[_NAME.format(at)], x) for at, x in enumerate(route.dtypes)]
        tensors = (each for _, each in leaves((inputs, fields)) if isinstance(each, torch.Tensor))
        kinds = Kinds(next(tensors).device, self.remembered)

        def given(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if path not in self.large_fields:
                return leaf.clone() if self.writes_data else leaf
            if route.start is None or path in route.given_fields:
                kinds.received.add(id(leaf))
                return leaf
            return Placeholder.of_kind(Kind(leaf.shape[:-1], leaf.dtype, leaf.device))

        return Run(route, inputs, kinds), mapped(self.program.as_given(fields), given)

    def passed_on(self, route: Route, outputs: list[torch.Tensor], fields: Fields) -> Passed:
        """A large field that nothing reads any more goes on as its sizes, with no elements."""

        def sent(path: Path, leaf: Any) -> Any:
            has_values = route.start is None or path in route.given_fields
            if path in self.large_fields and has_values and path not in route.sent_fields:
                return leaf.new_empty(*leaf.shape, 0)
            return leaf

        passed = {_NAME.format(at): _packed(each) for at, each in enumerate(outputs)}
        return {**passed, **mapped(fields, sent)}


def _fields_in(route: Route, passed: Passed) -> Fields:
    names = set(map(_NAME.format, range(len(route.dtypes))))
    return {name: each for name, each in passed.items() if name not in names}


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    """In a type that a plan can carry."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.int() if tensor.dtype in _WIDENED else tensor


def _unpacked(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_complex:
        return torch.view_as_complex(tensor)
    return tensor.to(dtype) if dtype in _WIDENED else tensor


class ModelPiece(Piece):
    def __init__(
        self, name: str, members: dict[str, nn.Module], shared: Shared, index: int
    ) -> None:
        super().__init__(name, shared.program.model, members)
        self._shared, self._index = shared, index

    def forward(self, passed: Passed) -> Any:
        route = self._shared.route_in_stage(self._index)
        return self._run(route, passed, _fields_in(route, passed)) if route else passed

    def _run(self, route: Route, passed: Passed, fields: Fields) -> Any:
        shared, program = self._shared, self._shared.program
        run, given = shared.begin(route, passed, fields)
        result = run.perform(lambda: program.finish(program.call(given), None))
        if route.end is None:
            return result
        is_before_loss = program.computes_loss and shared.route(self._index + 1).end is None
        return shared.passed_on(
            route, result, {} if is_before_loss and program.has_own_loss else fields
        )

    def initialize(self, module: nn.Module) -> None:
        if initializer := self._shared.initializers.get(module):
            initializer(module)
        elif reset := reset_method(module):
            reset()


class FirstPiece(ModelPiece):
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        x = keywords or (arguments[0] if len(arguments) == 1 else arguments)
        program = self._shared.program
        fields = program.fields_of(x)
        if arguments and keywords:
            fields |= program.fields_of(arguments)
        route = self._shared.route_in_stage(0)
        assert route
        return self._run(route, {}, fields)


class ModelLoss(OwnLoss):
    """The rest of the model's `forward` after its last weight, and then any `loss_fn`."""

    def __init__(self, shared: Shared, has_metrics: bool) -> None:
        super().__init__(shared.program.loss_fn)
        self._shared, self._has_metrics = shared, has_metrics
        routes = [each[-1] for each in shared.routes.values() if isinstance(each, list)]
        self.has_sides = any(each.main_loss for each in routes)
        answers = list(routes[0].data_answers.values())
        self.skips_data = len(answers) > _FEW_ANSWERS or list in map(type, answers)

    def _begin(self, passed: Passed, target: Any) -> tuple[Run, Fields]:
        shared, route = self._shared, self._shared.route(-1)
        if shared.program.has_own_loss:
            return shared.begin(route, passed, shared.program.fields_of(target))
        return shared.begin(route, passed, _fields_in(route, passed))

    def forward(self, passed: Passed, target: Any) -> Any:
        program = self._shared.program
        run, given = self._begin(passed, target)
        run.stops_at_main_loss = self.keeps_sides_apart and is_capturing() and not self._has_metrics
        if self.skips_data and is_capturing():
            given = run.skipping_data(given)
        result = run.perform(lambda: program.finish(program.call(given), target))
        if not self.keeps_sides_apart or run.main_loss is None:
            return result
        if run.stops_at_main_loss:
            return run.main_loss
        loss, metrics = split_metrics(result)
        run.main_loss.with_sides = loss
        return run.main_loss if loss is result else (run.main_loss, metrics)

    def model_output(self, passed: Passed, target: Any) -> Any:
        run, given = self._begin(passed, target)
        output = run.perform(lambda: self._shared.program.call(given))
        return mapped(output, lambda _, each: each if isinstance(each, torch.Tensor) else None)
