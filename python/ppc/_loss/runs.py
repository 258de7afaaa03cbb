"""Runs a loss on fake tensors, down each of its branches, and gives the graph of each run."""

import contextvars
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sympy
import torch

from ppc._base.errors import Error, bad_input
from ppc._base.expressions import ROWS, Expr
from ppc._base.layers import OwnLoss, split_metrics
from ppc._base.values import TensorType, Values, flatten
from ppc._fakes.fake_run import is_check
from ppc._fakes.stand_ins import Store
from ppc._loss.calls import Call, CallKey, Calls, Lineage, call_loss, tensors_passed
from ppc._loss.fakes import Fakes, Setting
from ppc._loss.graph import (
    Node,
    Source,
    UnlikeRunsError,
    bind_numbers,
    generalize,
    lift_number,
    number_node,
)
from ppc._loss.graph_builder import Recorder, Script
from ppc._loss.rows import Obstacle

_ROWS = 24  # Pairs, and groups of 3, 4, 6 or 8, all come out even.
_MOST_BRANCHES = 32
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


@dataclass(frozen=True)
class SeenCall:
    key: CallKey
    inputs: list[Node]
    outputs: list[Node]
    nodes: list[Node]  # all that it made
    constants: list[Any]  # expressions, where they change with the sizes
    is_repeated: bool  # in the backward pass, where nothing watches it


@dataclass
class Run:
    nodes: list[Node]
    read: dict[Expr, Node]
    calls: list[SeenCall]
    results: list[Any]  # the loss, and then the metrics; nodes once the run is generalized
    metrics: tuple[Any, ...] | None  # their names
    lineage: tuple[Lineage, ...]
    conditions: list[tuple[Node | None, bool]]
    passed: list[Node]  # what the layers gave the loss
    layers_asked: bool  # about their data
    changes_state: bool = False
    stores: list[Store] = field(default_factory=list)

    @property
    def answers(self) -> tuple[bool, ...]:
        return tuple(answer for _, answer in self.conditions)

    def constants_of(self, nodes: Iterable[Node]) -> dict[CallKey, list[Any]]:
        """Those of the calls that made these."""
        wanted = set(nodes)
        return {
            each.key: each.constants for each in self.calls if not wanted.isdisjoint(each.nodes)
        }


class Branches(NamedTuple):
    runs: list[Run]
    unread: str | None  # why one more branch, which is no check, failed


class _Seeing(Calls):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.seen: list[SeenCall] = []
        self._recorder = recorder

    def make(self, key: CallKey, call: Call) -> Any:
        self._recorder.begin_call(getattr(call.function, "__name__", ""))
        inputs = list(map(self._recorder.node_of, call.tensors))
        start, result = len(self._recorder.nodes), call.run()
        outputs = list(map(self._recorder.node_of, call.outputs(result)))
        for each in set(outputs) - set(inputs):
            each.is_returned = True
        nodes, constants = (
            self._recorder.nodes[start:],
            map(self._recorder.expression, call.constants),
        )
        self.seen.append(SeenCall(key, inputs, outputs, nodes, list(constants), _in_checkpoint()))
        self._recorder.begin_call("")
        return result


def _in_checkpoint() -> bool:
    """One kind hooks the saved tensors. The other is an autograd function, where this is off."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None or not torch._C._is_fwd_grad_enabled()


def lineage_of(result: Any, calls: Calls) -> tuple[Lineage, ...]:
    loss, metrics = split_metrics(result)
    return tuple(calls.lineage(each) for each in (loss, *metrics.values()))


def passing_checks(
    action: Callable[[Script], Any], answers: tuple[bool, ...] = (), usual: bool = False
) -> Any:
    """A layer that raises after a question about the data makes a check, which good data passes."""
    script = Script(answers)
    while True:
        script.start(usual, inspect.currentframe())
        try:
            return contextvars.copy_context().run(action, script)
        except (Exception, SystemExit):
            if script.in_loss or not script.avoid_last_answer():
                raise


def read_outputs(setting: Setting) -> Values:
    """What the last layer gives the loss."""

    def at(rows: int) -> Values:
        def run(script: Script) -> Values:
            fakes = Fakes(setting, rows, script)
            with fakes.running(all_layers=False):
                given = fakes.make(setting.last_inputs, Source.DATA)
                output = setting.layers[-1].call(given, setting.unpack[-1])
            try:
                layout, tensors = flatten(output, "the output")
            except Error as error:
                raise Obstacle("takes an object that ppc cannot look into", True, True) from error
            types = (
                TensorType(
                    str(i), t.dtype, tuple(map(fakes.recorder.expression, t.shape)), t.requires_grad
                )
                for i, t in enumerate(tensors)
            )
            return Values(layout, tuple(types))

        values: Values = passing_checks(run)
        return values

    def lifted(one: TensorType, other: TensorType) -> TensorType:
        pairs = zip(one.sizes, other.sizes, strict=True)
        sizes = (sympy.sympify(lift_number(x, y, _ROWS, setting.dims)) for x, y in pairs)
        return replace(one, sizes=tuple(sizes))

    def with_rows_first(given: TensorType) -> TensorType:
        sizes = tuple(map(sympy.sympify, given.sizes))
        return replace(given, sizes=(ROWS, *sizes[1:]) if sizes[:1] == (setting.micro,) else sizes)

    try:
        first, second = at(_ROWS), at(2 * _ROWS)
        if first != second:
            return Values(first.layout, tuple(map(lifted, first.types, second.types)))
    except Obstacle:
        raise
    except Exception:
        pass  # Then the layer works for some row counts only, which is its right.
    try:
        fixed = at(setting.micro)
    except Exception as error:
        raise Obstacle(f"follows a layer that fails without data ({_cause(error)})", True) from None
    return Values(fixed.layout, tuple(map(with_rows_first, fixed.types)))


def run_branches(setting: Setting, outputs: Values | None, usual: bool = False) -> Branches:
    """With no `outputs`, all the layers run first, and their questions get the `usual` answer."""
    runs: list[Run] = []
    failures: list[BaseException] = []
    open_answers: list[tuple[bool, ...]] = [()]
    for _ in range(_MOST_BRANCHES):
        given = open_answers.pop()
        asked: list[bool] = []
        try:
            first = run_once(setting, outputs, _ROWS, given, usual, asked)
            doubled = run_once(setting, outputs, 2 * _ROWS, given, usual)
            runs.append(_generalized(first, doubled, setting))
        except UnlikeRunsError:
            raise Obstacle("runs other operations for more rows, as a loop does", True) from None
        except Error:
            raise
        except (Exception, SystemExit) as error:
            failures.append(error)
        open_answers += [(*asked[:i], True) for i in range(len(given), len(asked))]
        if not open_answers and runs:
            unread = next((_cause(x) for x in failures if not is_check(x)), None)
            loss_fn = setting.layers[-1].loss_fn
            if isinstance(loss_fn, OwnLoss) and loss_fn.skips_data:  # Its constants may be data.
                unread = "the model reads numbers from its batch"
            return Branches(runs, unread)
        if not open_answers:
            cause = _cause(failures[0])
            raise Obstacle(f"fails on {_ROWS} or {2 * _ROWS} rows ({cause})", True, outputs is None)
    raise Obstacle(f"has more than {_MOST_BRANCHES} branches on its data", True)


def _cause(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def run_once(
    setting: Setting,
    outputs: Values | None,
    rows: int,
    answers: tuple[bool, ...],
    usual: bool = False,
    asked: list[bool] | None = None,
) -> Run:
    """It leaves the loss's answers in `asked`, even if it fails."""

    def run(script: Script) -> Run:
        fakes = Fakes(setting, rows, script)
        try:
            with fakes.running(all_layers=outputs is None) as stand_ins:
                found = record_call(fakes, setting, outputs, script)
        finally:
            if asked is not None:
                asked[:] = [answer for _, answer in script.asked]
        changes_state = bool(stand_ins.stores) or fakes.recorder.wrote_outside
        return replace(found, changes_state=changes_state, stores=stand_ins.stores)

    result: Run = passing_checks(run, answers, usual)
    return result


def record_call(fakes: Fakes, setting: Setting, outputs: Values | None, script: Script) -> Run:
    recorder, calls = fakes.recorder, _Seeing(fakes.recorder)
    target = fakes.make(setting.y, Source.DATA)
    value = fakes.make(outputs or setting.x, Source.OUTPUT if outputs else Source.DATA)
    with recorder:
        for layer, unpack in zip(() if outputs else setting.layers, setting.unpack, strict=False):
            value = layer.call(value, unpack)
        passed = list(map(recorder.node_of, tensors_passed(value)))
        script.in_loss = True
        result = call_loss(setting.layers[-1].loss_fn or print, value, target, calls)
    loss, metrics = split_metrics(result)
    results = [_result(recorder, *each) for each in (("", loss), *metrics.items())]
    return Run(
        nodes=recorder.nodes,
        read=recorder.read,
        calls=calls.seen,
        results=results,
        metrics=tuple(metrics) if result is not loss else None,
        lineage=lineage_of(result, calls),
        conditions=[(recorder.expression(each), answer) for each, answer in script.asked],
        passed=passed,
        layers_asked=bool(script.heard.answers),
    )


def _result(recorder: Recorder, name: Any, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return recorder.node_of(value)
    if isinstance(value, _NUMBERS):
        return recorder.expression(value)
    raise bad_input(
        f"the metric `{name}` is a {type(value).__name__}", "make each metric a tensor or a number"
    )


def _lift_constant(first: Any, second: Any, setting: Setting) -> Any:
    if all(isinstance(each, int | float | sympy.Expr) for each in (first, second)):
        return lift_number(first, second, _ROWS, setting.dims)
    return first if first == second else None


def _generalized(run: Run, doubled: Run, setting: Setting) -> Run:
    generalize(run.nodes, doubled.nodes, _ROWS, setting.dims)
    if (len(run.conditions), len(run.calls)) != (len(doubled.conditions), len(doubled.calls)):
        raise UnlikeRunsError
    for node in run.nodes:
        bind_numbers(node, run.read)

    for call, other in zip(run.calls, doubled.calls, strict=True):
        both = zip(call.constants, other.constants, strict=False)
        call.constants[:] = [_lift_constant(x, y, setting) for x, y in both]

    def as_node(first: Any, second: Any) -> Any:
        if first is None or isinstance(first, Node):
            return first
        number = sympy.sympify(lift_number(first, second, _ROWS, setting.dims))
        node = number_node(number, run.read, len(run.nodes))
        node.dtype = torch.int64 if isinstance(first, int) or number.is_integer else node.dtype
        return run.read.get(number, node)

    pairs = zip(run.conditions, doubled.conditions, strict=True)
    run.conditions = [(as_node(one, other), answer) for (one, answer), (other, _) in pairs]
    run.results = list(map(as_node, run.results, doubled.results))
    return run
