"""Works out from `loss_fn` itself how its value on a whole batch follows from its microbatches."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ppc._base.errors import bad_input
from ppc._base.expressions import ROWS
from ppc._base.values import Values
from ppc._loss.calls import CallKey, Lineage, Tail
from ppc._loss.fakes import Setting
from ppc._loss.forms import PER_ROW, Forms, Kind, Scale, is_zero
from ppc._loss.graph import Node, Program, Source, size_node
from ppc._loss.probes import find_obstacle
from ppc._loss.rows import Obstacle
from ppc._loss.runs import Branches, Run, read_outputs, run_branches


@dataclass(frozen=True)
class Result:
    """The loss or a metric: a sum of terms, one for each scale."""

    scales: tuple[Scale, ...] = (PER_ROW,)
    tail: Tail | None = None  # with several terms; the first is then all that is constant
    counted: Node | None = None  # It follows from the counts alone, and has no terms.
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32

    def containers_in(self, other: "Result") -> list[int]:
        """Of its terms among those of a result that has them all."""
        return [
            0 if self.tail and at == 0 else other.scales.index(each, bool(other.tail))
            for at, each in enumerate(self.scales)
        ]


@dataclass(frozen=True)
class Branch:
    """What the loss does where the whole batch meets the conditions."""

    results: tuple[Result, ...] = (Result(),)
    conditions: tuple[tuple[Node, bool], ...] = ()
    counts: tuple[Node, ...] = ()
    calls_of_counts: Mapping[int, Sequence[CallKey]] = field(default_factory=dict)  # by their keys
    added: tuple[
        tuple[int, Scale | None], ...
    ] = ()  # the key and scale of each summand of the loss
    keys: tuple[int, ...] = ()  # of its results; equal for branches that compute the same

    @property
    def derived(self) -> list[Node]:
        """All that is computed from the counts."""
        factors = [f.node for each in self.results for scale in each.scales for f in scale]
        counted = [each.counted for each in self.results if each.counted]
        return [*factors, *counted, *(node for node, _ in self.conditions)]


@dataclass(frozen=True)
class Recipe:
    branches: tuple[Branch, ...] = (Branch(),)
    metrics: tuple[Any, ...] | None = None  # their names; None if the loss comes alone
    obstacle: Obstacle | None = None  # It takes only microbatches that the user has made.
    lineages: frozenset[tuple[Lineage, ...]] = frozenset()  # none if the loss could not be run
    # Of the calls that the counts were read from, which must therefore stay as they are.
    constants: Mapping[CallKey, Sequence[Any]] = field(default_factory=dict)
    # Why a branch could not be read. Every call is then checked, with all its constants.
    unread: str | None = None
    given_divisor: str | None = None  # a field with no rows, by which the loss divides a sum
    passed: Mapping[int, Node] = field(default_factory=dict)  # outputs that the counts come from
    outputs: Values | None = None  # None if it had to look into the layers

    @property
    def counts(self) -> list[Node]:
        found = [PER_ROW[0].node, *(each for branch in self.branches for each in branch.counts)]
        return _distinct([*found, *self.dims.values()])

    @property
    def dims(self) -> dict[str, Node]:
        """Sizes that are computed with beside counts, each with its sum over the rows."""
        counts = [each for branch in self.branches for each in branch.counts]
        nodes = Program((x for each in self.branches for x in each.derived), counts).nodes
        given = {each.key for each in counts}
        numbers = [each for each in nodes if each.operation is Source.NUMBER]
        free = {size for each in numbers if each.key not in given for size in each.free_sizes}
        return {each.name: size_node(ROWS * each) for each in sorted(free, key=str)}

    @property
    def outline(self) -> Any:
        """All that the ranks and replicas come to rely on."""
        branches = [
            (
                [(x.scales, x.shape, x.counted and x.counted.key) for x in branch.results],
                [(node.key, answer) for node, answer in branch.conditions],
            )
            for branch in self.branches
        ]
        return branches, self.metrics, self.obstacle and self.obstacle.is_doubt


def read_recipe(setting: Setting, outputs: Values | None = None) -> Recipe:
    branches = None
    try:
        outputs = outputs or read_outputs(setting)
        branches = run_branches(setting, outputs)
        recipe = replace(_recipe(branches), outputs=outputs)
    except Obstacle as obstacle:
        recipe = Recipe(obstacle=obstacle.with_traceback(None))
    if recipe.obstacle and recipe.obstacle.needs_count:
        with suppress(Obstacle):  # The first obstacle says more.
            whole = run_branches(setting, None)
            recipe = _with_layers(setting, whole) or replace(recipe, obstacle=_branching_layers())
            outputs, branches = (outputs, branches) if branches else (None, whole)
    if branches and recipe.obstacle is None:
        return replace(recipe, obstacle=find_obstacle(setting, outputs, branches.runs))
    return recipe


def _with_layers(setting: Setting, branches: Branches) -> Recipe | None:
    """None if it depends on the layers' branches, which ppc cannot steer."""
    recipe = _recipe(branches)
    if any(each.layers_asked for each in branches.runs):
        other = _recipe(run_branches(setting, None, usual=True))
        return recipe if other.outline == recipe.outline else None
    return recipe


def _branching_layers() -> Obstacle:
    return Obstacle("gets a count or a mean that depends on which branch a layer takes", True)


def _recipe(branches: Branches) -> Recipe:
    """Runs must agree, unless counts tell them apart: only those are known for the whole batch."""
    runs, unread = branches
    if len({run.metrics for run in runs}) > 1:
        raise bad_input(
            "loss_fn returns other metrics from each branch", "return the same ones each time"
        )
    lineages = frozenset(run.lineage for run in runs)
    constants: dict[CallKey, list[Any]] = {}
    for run in runs if unread else ():
        _merge(constants, run.constants_of(Program(run.results).nodes))
    if len({_keys(run) for run in runs}) == 1 and not unread:
        runs = [replace(runs[0], conditions=[])]
    readers = [_Reader(run) for run in runs]
    obstacles = [each for reader in readers for each in reader.obstacles]
    distinct: dict[Any, _Reader] = {}
    for reader in readers:
        answers = tuple((node.key, answer) for node, answer in reader.branch.conditions)
        if _keys(distinct.setdefault(answers, reader).run) != _keys(reader.run):
            obstacles.append(
                Obstacle(
                    "branches on a value of the whole batch", reader.is_unlike(distinct[answers])
                )
            )
    obstacles += [Obstacle("branches on its data in too many ways", True)] * _overlap(distinct)
    worst = max(obstacles, key=lambda each: (each.needs_count, each.is_doubt), default=None)
    for reader in readers if not (worst and worst.needs_count) else ():
        reader.check_metrics(may_mix=worst is not None)
    for reader in readers:
        _merge(constants, reader.constants)
    return Recipe(
        branches=tuple(each.branch for each in distinct.values()),
        metrics=runs[0].metrics,
        obstacle=worst,
        lineages=lineages,
        constants=constants,
        unread=unread,
        given_divisor=next(filter(None, (each.given_divisor() for each in readers)), None),
        passed={at: each for reader in readers for at, each in reader.passed.items()},
    )


def _merge(constants: dict[CallKey, list[Any]], more: Mapping[CallKey, list[Any]]) -> None:
    """A constant that differs between branches is none."""
    for key, values in more.items():
        pairs = zip(constants.get(key, values), values, strict=False)
        constants[key] = [one if one == other else None for one, other in pairs]


def _overlap(answers: Iterable[tuple[tuple[int, bool], ...]]) -> bool:
    """Whether two runs differ by no count."""
    runs = list(answers)
    return any(
        not any((key, not answer) in other for key, answer in one)
        for index, one in enumerate(runs)
        for other in runs[:index]
    )


def _keys(run: Run) -> tuple[int, ...]:
    return tuple(each.key for each in run.results)


def _distinct(nodes: Iterable[Node]) -> list[Node]:
    return list({each.key: each for each in nodes}.values())


class _Reader:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._forms = forms = Forms(run.nodes)
        self._obstacles: dict[int, Obstacle] = {}  # by the index of the result
        results = tuple(map(self._result, range(len(run.results))))
        conditions = [(node, answer) for node, answer in run.conditions if node]
        known = [x for x in conditions if forms[x[0]].is_counted and not forms[x[0]].obstacle]
        branch = Branch(results, tuple(known))
        for each in branch.derived:
            forms[each]
        reached = Program(branch.derived, forms.counts).nodes
        counted = {each.key for each in forms.counts}
        counts = _distinct(each for each in reached if each.key in counted)
        summed = [node for node, each in zip(run.results, results, strict=True) if not each.counted]
        summands = forms.summands(summed)
        calls = {each.key: self._calls_of(each) for each in counts if each.key not in summands}
        added = tuple(self._added(run.results[0]))
        self.branch = replace(
            branch, counts=tuple(counts), calls_of_counts=calls, added=added, keys=_keys(run)
        )
        needed = set(Program(branch.derived).nodes)
        self.constants = run.constants_of(needed)
        self.passed = {
            at: each for at, each in enumerate(run.passed) if each in needed and forms[each].known
        }

    @property
    def obstacles(self) -> list[Obstacle]:
        """The loss's; and a metric's, where a look into the layers may help."""
        return [
            each for index, each in self._obstacles.items() if index == 0 or self._may_help(each)
        ]

    def _calls_of(self, count: Node) -> tuple[CallKey, ...]:
        """Those that can be made to return another count."""
        calls = [
            call
            for call in self.run.calls
            if [each.key for each in call.outputs] == [count.key]
            and call.outputs[0] not in call.inputs
        ]
        return () if any(each.is_repeated for each in calls) else tuple(x.key for x in calls)

    def _may_help(self, obstacle: Obstacle) -> bool:
        return obstacle.needs_count and any(n.operation is Source.OUTPUT for n in self.run.nodes)

    def is_unlike(self, other: "_Reader") -> bool:
        own, theirs = self.branch.results[0], other.branch.results[0]
        return own.scales != theirs.scales or own.tail is not None

    def check_metrics(self, may_mix: bool) -> None:
        """Beside a loss that mixes rows a metric may too, if it ends in a sum or a mean."""
        for index, obstacle in self._obstacles.items():
            ends_well = self._forms[self.run.results[index]].kind in (Kind.TOTAL, Kind.TERMS)
            if index == 0 or (may_mix and ends_well):
                continue
            raise bad_input(
                f"the metric `{self._name(index)}` cannot be put together from microbatches: it "
                f"{obstacle.reason}",
                "return sums or means over the rows, and compute the rest from the step's result",
                *filter(None, [obstacle.location]),
            )

    def _name(self, index: int) -> Any:
        return (self.run.metrics or ())[index - 1]

    def _result(self, index: int) -> Result:
        node = self.run.results[index]
        form = self._forms[node]
        if not all(size.is_Integer for size in node.shape):
            raise bad_input(
                f"the size of the metric `{self._name(index)}` changes with the batch"
                if index
                else "loss_fn returns more than one number",
                "return a sum or a mean; eval_step(return_outputs=True) gives the outputs",
            )
        result = Result(shape=tuple(map(int, node.shape)), dtype=node.dtype)
        if form.obstacle:
            self._obstacles[index] = form.obstacle
        try:
            if form.is_counted and index > 0:
                return replace(result, scales=(), counted=node)
            if form.kind is Kind.TERMS:
                scales = [PER_ROW]
                tail = self._tail(node, scales, needs_gradients=index == 0)
                return replace(result, scales=tuple(scales), tail=tail)
        except Obstacle as obstacle:
            self._obstacles[index] = obstacle.at(node)
        is_total = form.kind is Kind.TOTAL and form.scale is not None
        return replace(result, scales=(form.scale or (),)) if is_total else result

    def _tail(self, last: Node, scales: list[Scale], needs_gradients: bool) -> Tail:
        made_by: dict[Node, tuple[CallKey, int]] = {}
        for call in self.run.calls:
            for place, node in enumerate(call.outputs):
                made_by.setdefault(node, (call.key, place))
        inputs = {call.key: call.inputs for call in self.run.calls}
        calls: dict[CallKey, list[Any]] = {}

        def role(node: Node) -> Any:
            form = self._forms[node]
            if form.kind in (Kind.FIXED, Kind.STATISTIC):
                return None
            if form.kind is Kind.TOTAL and form.scale is not None:
                if form.scale not in scales[1:]:
                    scales.append(form.scale)
                return scales.index(form.scale, 1)
            hidden = needs_gradients and not node.with_gradients
            if form.kind is not Kind.TERMS or node not in made_by or hidden:
                raise Obstacle("adds different kinds of mean where ppc cannot scale them", True)
            key = made_by[node][0]
            if key not in calls:
                calls[key] = list(map(role, inputs[key]))
            return made_by[node]

        result = role(last)
        return Tail(calls, result)

    def _added(self, node: Node) -> list[tuple[int, Scale | None]]:
        if node.name == "add" and node.named.get("alpha", 1) == 1:
            operands = [each for each in node.arguments[:2] if not is_zero(each)]
            if all(isinstance(each, Node) for each in operands):
                return [each for operand in operands for each in self._added(operand)]
        form = self._forms[node]
        return [(node.key, form.scale if form.kind is Kind.TOTAL else None)]

    def given_divisor(self) -> str | None:
        if () not in self.branch.results[0].scales:
            return None
        nodes = Program(self.run.results[:1]).nodes
        divisors = [each.inputs[-1] for each in nodes if each.name in ("div", "reciprocal")]
        fixed = [each for each in divisors if self._forms[each].kind is Kind.FIXED]
        data = (each for each in Program(fixed).nodes if each.operation is Source.DATA)
        return next((each.arguments[0] for each in data), None)
