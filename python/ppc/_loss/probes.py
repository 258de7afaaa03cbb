"""Runs a loss again in ways that a step will, and that its first runs do not show."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
from torch.utils._pytree import tree_leaves

from ppc._base.values import Values
from ppc._fakes.stand_ins import Store
from ppc._loss.calls import constants_agree
from ppc._loss.fakes import Fakes, Setting
from ppc._loss.graph import Node, Program, Source
from ppc._loss.graph_builder import Script
from ppc._loss.rows import Obstacle
from ppc._loss.runs import Run, passing_checks, record_call, run_once
from ppc._state.generators import GLOBAL, rigged
from ppc._state.unsettled import ASK, unsettled

_ROWS = 24


def find_obstacle(setting: Setting, outputs: Values | None, runs: Sequence[Run]) -> Obstacle | None:
    if any(_uses_own_state(setting, outputs, each) for each in runs if each.changes_state):
        obstacle = Obstacle("uses a value that each of its calls changes, such as a counter")
        obstacle.remedy = "change that value between steps, from a metric if it needs the batch"
        return obstacle
    for rows in sorted({1, setting.batch}):
        if not all(_holds_at(rows, setting, outputs, each.answers, runs) for each in runs):
            return Obstacle(f"treats a batch of {rows} unlike one of {_ROWS}")
    return None


def _holds_at(
    rows: int,
    setting: Setting,
    outputs: Values | None,
    answers: tuple[bool, ...],
    runs: Sequence[Run],
) -> bool:
    """A threshold, as in `min(len(y), 16)`, shows at the fewest rows or the most."""
    try:
        found = run_once(setting, outputs, rows, answers)
    except (Exception, SystemExit):
        return True  # So will the real call.
    point = {**setting.dims, "b": rows}
    constants = {call.key: call.constants for call in found.calls}
    return any(
        run.lineage == found.lineage
        and constants_agree(run.constants_of(Program(run.results).nodes), constants, point)
        for run in runs
    )


def _uses_own_state(setting: Setting, outputs: Values | None, run: Run) -> bool:
    """One process calls the loss once in a step, and a pipeline once for each microbatch."""
    digests = functools.partial(_digests, setting, outputs, run)
    try:
        (first, second), stores = digests(2)
        if first != second:
            return True
        counters = _counters(run.stores, stores)
        return bool(counters) and digests(1, counters, True)[0] != digests(1, counters, False)[0]
    except (Exception, SystemExit):
        return False  # It logs a value in a way that needs data.


def _counters(once: Sequence[Store], twice: Sequence[Store]) -> list[Store]:
    later = {
        each.container.slot(key): value for each in twice for key, value in each.written.items()
    }
    return [
        Store(store.container, {key: unsettled(value)})
        for store in once
        for key, value in store.written.items()
        if {type(value), type(later.get(store.container.slot(key)))} <= {int, float}
        and value != later[store.container.slot(key)]
    ]


def _digests(
    setting: Setting,
    outputs: Values | None,
    run: Run,
    times: int,
    planted: Sequence[Store] = (),
    outcome: bool = False,
) -> tuple[list[Any], list[Store]]:
    """Of calls in a row. Each comparison of a planted number has that outcome."""
    generators = [*GLOBAL, *(each.container.holder for each in run.stores)]

    def call_in_a_row(script: Script) -> tuple[list[Any], list[Store]]:
        ASK.set(lambda: outcome)
        fakes, found = Fakes(setting, _ROWS, script), []
        with fakes.running(outputs is None, planted) as stand_ins:
            for _ in range(times):
                start = len(fakes.recorder.nodes)
                script.asked, script.in_loss = [], False
                with rigged(generators, "", 0):
                    found.append(_digest(record_call(fakes, setting, outputs, script), start))
        return found, stand_ins.stores

    result: tuple[list[Any], list[Store]] = passing_checks(call_in_a_row, run.answers)
    return result


def _digest(run: Run, start: int) -> list[Any]:
    """How the results come about. Nodes before `start` are those of an earlier call."""
    digests: dict[Node, int] = {}

    def of(value: Any) -> Any:
        if not isinstance(value, sympy.Basic):
            return digests[value] if isinstance(value, Node) else repr(value)
        # Each call has new symbols for the numbers that it reads from tensors.
        names = {
            each: sympy.Symbol(f"n{digests.get(run.read.get(each))}")  # type: ignore[arg-type]
            for each in value.free_symbols
            if not each.is_positive
        }
        return value.xreplace(names)

    for node in run.nodes:
        parts: Any = node.keywords.get("identity")
        if node in run.passed or node.operation in (Source.DATA, Source.OUTPUT):
            parts = node.position - start
        elif node.operation is not Source.OUTSIDE:
            parts = tuple(map(of, tree_leaves((node.arguments, node.keywords))))
        digests[node] = hash((node.operation, node.index, parts))
    return list(map(of, run.results))
