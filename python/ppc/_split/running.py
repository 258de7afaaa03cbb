"""Runs the model's own `forward` for one layer.

Up to the layer's start, modules are stubs and only data is computed. From there all is real, with
the tensors that the layer was sent in their places. At its end, the run is broken off.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from ppc._base.capturing import is_capturing
from ppc._base.errors import bad_input
from ppc._base.spreading import unspread
from ppc._split import functions, hollow
from ppc._split.interception import (
    Key,
    Scope,
    from_root,
    intercepting,
    location_of,
    without_checkpoints,
)
from ppc._split.placeholders import Kind, Kinds, Origin, Placeholder, by_value, is_weight, stand_in
from ppc._split.routes import ARGUMENT, INPUT, Route, Stub
from ppc._split.structures import Path, leaf_at, leaves, mapped, substituted
from ppc._split.tracing import BASE, CONSTANTS, RESULT, STORED, TARGET, Argument
from ppc._state.objects import ABSENT
from ppc._state.reach import find_state

_OF_DEVICES = {"device", "is_cuda", "is_cpu", "is_meta"}


class _Stop(BaseException):
    """Not an Exception, which the model's code might catch."""


class _Lost:
    """In a stub's result, for an object that only the real module could make."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"`{name}` of an object that a module of another stage returns")


class Run(TorchFunctionMode):
    def __init__(self, route: Route, inputs: list[torch.Tensor], kinds: Kinds) -> None:
        super().__init__()
        self.main_loss: torch.Tensor | None = None
        self.stops_at_main_loss = False
        self._skips_data = False
        self._route, self._inputs, self._kinds = route, inputs, kinds
        kinds.received.update(map(id, inputs))
        self._scope = Scope()
        self._is_own = route.start is None
        self._is_inside = False  # one of its own modules
        self._kept: dict[tuple[Key, Any], Any] = {(INPUT, at): x for at, x in enumerate(inputs)}
        # Data that an earlier layer wrote its results to, and what stands for it, by its id.
        self._written: dict[int, tuple[torch.Tensor, Placeholder]] = {}
        self._filled: list[Placeholder] = []
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = []  # with their earlier entries
        self._stored: list[tuple[dict[str, Any], str, Any]] = []  # to put back, in order

    def perform(self, action: Callable[[], Any]) -> Any:
        """Gives the layer's outputs, or for the last one the result of `action`."""
        route = self._route
        with ExitStack() as stack:
            stack.callback(self._clean_up)
            stack.enter_context(intercepting(route.modules, self._call))
            stack.enter_context(without_checkpoints(lambda: not self._is_inside, int))
            if route.is_eager:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            try:
                with self:
                    result = from_root(action)
            except _Stop:
                return self._outputs()
            if missed := route.end if self._is_own else route.start:
                _refuse_other_way(missed.key, "does not come here")
            return mapped(result, self._final)

    def _final(self, path: Path, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            leaf = self._resolved(leaf)
        return leaf.received if isinstance(leaf, Placeholder) else leaf

    def _clean_up(self) -> None:
        """Nothing of this microbatch may serve the next one."""
        for each in self._filled:
            each.received = None
        for table, earlier in reversed(self._tables):
            left = [name for name, each in table.items() if isinstance(each, Placeholder)]
            self._stored += [(table, name, earlier.get(name, ABSENT)) for name in left]
        for table, name, value in self._stored:
            if value is ABSENT:
                table.pop(name, None)
            else:
                table[name] = value
        self._tables.clear()  # They lead back here, and a cycle would keep the activations.

    def _outputs(self) -> list[torch.Tensor]:
        outputs = []
        for source in self._route.sends:
            if isinstance(source, torch.dtype):
                outputs.append(torch.zeros((), dtype=source, device=self._kinds.device))
            elif isinstance(found := self._kept.get(source), torch.Tensor):
                outputs.append(self._real(found))
            else:
                self._refuse_at(source[0], "lacks a tensor here that a later layer needs")
        # A trace gives each result an identity of its own.
        for place, index in () if is_capturing() else self._route.places.items():
            found = self._kept.get(place)
            if isinstance(found, torch.Tensor) and self._if_received(found) is not outputs[index]:
                self._refuse_at(place[0], "has two tensors here where the example had one")
        return outputs

    def _refuse_at(self, key: Key, how: str) -> NoReturn:
        end = self._route.end
        _refuse_other_way(end.key if key is ARGUMENT and end else key, how)

    def _resolved(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._written[id(tensor)][1] if id(tensor) in self._written else tensor

    def _real(self, tensor: torch.Tensor) -> torch.Tensor:
        return by_value(self._resolved(tensor))

    def _if_received(self, tensor: torch.Tensor) -> torch.Tensor:
        found = self._resolved(tensor)
        return (
            found
            if not isinstance(found, Placeholder) or found.received is None
            else found.received
        )

    def _by_type(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = self._if_received(tensor)
        is_elsewhere = isinstance(tensor, Placeholder) or is_weight(tensor)
        return stand_in(self._kinds.of(tensor)) if is_elsewhere else tensor

    def _fill(self, leaf: Any, index: int) -> None:
        if isinstance(leaf, torch.Tensor) and isinstance(
            found := self._resolved(leaf), Placeholder
        ):
            found.received = self._inputs[index]
            self._filled.append(found)

    def _pass(self, key: Key, is_before: bool) -> None:
        if (key, is_before) == self._route.start:
            self._is_own = True
        elif (key, is_before) == self._route.end:
            if not self._is_own and self._route.start:
                _refuse_other_way(self._route.start.key, "does not come here")
            raise _Stop

    def _keep(self, key: Key, outputs: Any) -> None:
        for path in self._route.keeps.get(key, ()):
            if path[0] == STORED:
                module = self._route.modules[key[1]]
                inner = module.get_submodule(path[1][len(key[1]) :].lstrip("."))
                self._kept[key, path] = vars(inner).get(path[2])
            else:
                self._kept[key, path] = leaf_at(outputs, path)

    def _call(self, path: str, module: nn.Module, call: Any, /, *given: Any, **named: Any) -> Any:
        if self._is_inside or self._kinds.is_busy:
            return call(*given, **named)
        route, key = self._route, self._scope.next_key(path)
        if (key, True) == route.end:
            self._keep(ARGUMENT, (given, named))
        elif (key, True) == route.start:
            for place, index in route.takes.get(ARGUMENT, {}).items():
                self._fill(leaf_at((given, named), place), index)
        self._pass(key, True)
        if not self._is_own and key in route.stubs:
            result = self._stub(key, module, route.stubs[key], (given, named))
        elif self._is_own and key not in route.opened:
            given, named = substituted((given, named), self._if_received)
            result = self._unobserved(functools.partial(call, *given, **named))
        else:
            outer, self._scope = self._scope, Scope(key)
            self._tables += [(each, each.copy()) for each in (vars(module), module._buffers)]
            try:
                result = call(*given, **named)
            finally:
                self._scope = outer
            for place, index in route.takes.get(key, {}).items():
                self._fill(leaf_at({RESULT: result}, place), index)
        if self._is_own:
            self._keep(key, {RESULT: result})
            if key in route.outlines:
                _check_outline(key, route.outlines[key], result, (given, named))
        self._pass(key, False)
        return result

    def _unobserved(self, call: Callable[[], Any]) -> Any:
        self._is_inside = True
        try:
            if _get_current_function_mode() is not self:
                return call()
            with _pop_mode_temporarily():
                return call()
        finally:
            self._is_inside = False

    def _taken(self, key: Key, path: Path, placeholder: Placeholder) -> torch.Tensor:
        index = self._route.takes.get(key, {}).get(path)
        if index is None:
            return placeholder
        if key not in self._route.in_functions:
            return self._inputs[index]
        self._fill(placeholder, index)  # The function would cut the input from its history.
        return placeholder

    def _stub(self, key: Key, module: nn.Module, stub: Stub, given: Any) -> Any:
        function = functools.partial(_without_effects, module, stub, self._kinds.device)
        origin = Origin(self._kinds, (key[1], module.training), function, given, stub.looks)

        def leaf(path: Path, outlined: Any) -> Any:
            if outlined is torch.Tensor:
                return self._taken(key, path, Placeholder.of_origin(origin, path))
            if isinstance(outlined, Argument):
                return leaf_at(given, outlined.path)
            return _Lost() if outlined is object else outlined

        for path, holder in stub.stored:
            self._stored.insert(0, (vars(holder), path[2], vars(holder).get(path[2], ABSENT)))
            vars(holder)[path[2]] = leaf(path, torch.Tensor)
        return mapped(stub.outline, leaf, (RESULT,))

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if self._is_inside:
            return function(*arguments, **keywords)
        name = functions.name_of(function)
        if functions.describes(name, arguments, keywords):
            return self._describe(name, function, arguments, keywords)
        route = self._route
        needs_key = self._skips_data or name in route.functions
        key = self._scope.next_operation(name) if needs_key else ()
        if (position := functions.taken_by_type(name)) is not None and position < len(arguments):
            typed = substituted(arguments[position], self._by_type)
            arguments = (*arguments[:position], typed, *arguments[position + 1 :])
        if self._is_own:
            result = self._operate(key, name, function, arguments, keywords)
        elif self._skips_data and key in route.data_answers:
            result = route.data_answers[key]
        elif self._skips_data and key in route.needed_data:
            result = self._operate(key, name, function, arguments, keywords)
        elif (
            self._skips_data or key in route.skipped or not self._is_data(name, arguments, keywords)
        ):
            key = key or self._scope.next_operation(name)
            result = self._skip(key, name, function, arguments, keywords)
        else:
            result = function(*arguments, **keywords)
        self._pass(key, False)
        return result

    def _describe(self, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        first = arguments[0]
        attribute = functions.attribute_of(function) if name == "__get__" else ""
        if type(first) is Placeholder:
            if attribute in Kind._fields:
                return getattr(first.kind(), attribute)
            arguments = substituted(arguments, self._by_type)
        elif attribute in _OF_DEVICES and first.device != self._kinds.device:
            arguments = (self._by_type(first),)
        return function(*arguments, **keywords)

    def _is_data(self, name: str, arguments: Any, keywords: Any) -> bool:
        for each in functions.read_by(name, arguments, keywords):
            if id(each) in self._written or not self._kinds.is_data(each):
                return False
        return not functions.may_draw(name)

    def skipping_data(self, fields: Any) -> Any:
        """For fields with no values: it leaves out what the loss does not read, and takes the
        example's branches. The model must not see that they are fake, or it would take others."""

        def hidden(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or isinstance(leaf, Placeholder):
                return leaf
            self._filled.append(Placeholder.make())
            self._filled[-1].received = leaf
            return self._filled[-1]

        self._skips_data = True
        return mapped(fields, hidden)

    def _operate(self, key: Key, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        route = self._route
        arguments, keywords = substituted((arguments, keywords), self._real)
        result = function(*arguments, **keywords)
        if key in route.keeps or (route.main_loss and key == route.main_loss[0]):
            target = functions.written_by(name, arguments, keywords)
            outputs = {RESULT: result, TARGET: target, BASE: getattr(target, "_base", None)}
            self._keep(key, outputs)
            if route.main_loss and key == route.main_loss[0]:
                self.main_loss = leaf_at(outputs, route.main_loss[1]).clone()
                if self.stops_at_main_loss:
                    raise _Stop
        if key in route.answers and result != route.answers[key]:
            _refuse_other_way(key, "takes the other branch here, which later stages cannot know")
        return result

    def _skip(self, key: Key, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        skip = self._route.skipped.get(key)
        if name in functions.ANNOTATING or (skip and skip.answer is not None):
            return skip and skip.answer
        if (target := functions.written_by(name, arguments, keywords)) is not None:
            is_data = self._kinds.is_data(target)
            for role, each in ((TARGET, target), (BASE, target._base if is_data else None)):
                if is_data and each is not None and id(each) not in self._written:
                    kind = Kind(each.shape, each.dtype, each.device)
                    self._written[id(each)] = each, Placeholder.of_kind(kind)
                if (index := self._route.takes.get(key, {}).get((role,))) is not None:
                    self._fill(each, index)
            return None if name == "__setitem__" else self._resolved(target)
        given = arguments, keywords
        if self._written:
            given = substituted(mapped(given, lambda _, each: each), self._resolved)
        operation = functools.partial(_as_result, function)
        origin = Origin(self._kinds, key[1], operation, given, not skip or skip.looks)
        if skip and skip.is_single:
            return self._taken(key, (RESULT,), Placeholder.of_origin(origin, (RESULT,)))
        return mapped(
            origin.placeholders()[RESULT],
            lambda path, each: each if each is None else self._taken(key, path, each),
            (RESULT,),
        )


def _as_result(function: Any, /, *arguments: Any, **keywords: Any) -> dict[str, Any]:
    return {RESULT: function(*arguments, **keywords)}


def _without_effects(
    module: nn.Module, stub: Stub, device: torch.device, /, *arguments: Any, **keywords: Any
) -> dict[str, Any]:
    modules = list(module.modules())
    with (
        unspread(),
        hollow.without_weights(find_state(modules), modules, device),
        torch.compiler.set_stance("force_eager"),
    ):
        outputs = {RESULT: module.forward(*arguments, **keywords), STORED: {}}
        for (_, path, name), holder in stub.stored:
            outputs[STORED].setdefault(path, {})[name] = vars(holder).get(name)
    return outputs


def _check_outline(key: Key, outline: dict[Path, Any], result: Any, given: Any) -> None:
    """What is missing does no harm here: if a later layer needs it, it cannot be sent."""
    for path, leaf in leaves(result):
        expected = outline.get(path)
        if isinstance(expected, Argument):
            is_alike = leaf is leaf_at(given, expected.path)
        elif isinstance(leaf, CONSTANTS):
            is_alike = leaf is None or leaf == expected
        else:
            is_alike = expected is (torch.Tensor if isinstance(leaf, torch.Tensor) else object)
        if not is_alike:
            _refuse_other_way(key, "gets a result of another form from this module")


def _refuse_other_way(key: Key, how: str) -> NoReturn:
    raise bad_input(
        f"the model's forward goes another way than it did for the example: it {how}",
        "make the code between the blocks do the same for every batch, or move it into a block; "
        "after a change to the model, split it again",
        location_of(key),
    )
