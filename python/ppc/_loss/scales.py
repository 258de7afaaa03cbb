"""Computes the counts of microbatches, and from counts the scales of a loss's terms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ppc._base.expressions import Point
from ppc._loss.calls import CallKey
from ppc._loss.forms import Scale
from ppc._loss.graph import Node, Program, Source
from ppc._loss.recipe import Branch, Recipe, Result

Counts = tuple[float, ...]  # in the order of Recipe.counts; the rows come first
_CPU = torch.device("cpu")


class Derived:
    """The values of all that one branch computes from some counts."""

    def __init__(self, branch: Branch, values: Mapping[int, float]) -> None:
        self._values = values
        self.takes_branch = all(bool(self[node]) == answer for node, answer in branch.conditions)

    def __getitem__(self, node: Node) -> float:
        return self._values[node.key]

    def of(self, scale: Scale) -> float:
        """Not a number where it divides by zero."""
        if any(each.power < 0 and self[each.node] == 0 for each in scale):
            return math.nan
        return math.prod(self[each.node] ** each.power for each in scale)


@dataclass(frozen=True)
class Adjusted:
    """A microbatch as the loss is to see it."""

    actual: Derived
    seen: Derived
    follows: bool  # It computes what the whole batch's branch does.
    replace: Mapping[CallKey, float] = field(default_factory=dict)
    shorter: Result | None = None  # its loss, where it takes a branch that leaves out empty terms

    def is_empty(self, scale: Scale) -> bool:
        """Whether a term with this scale is a mean over nothing."""
        return any(each.own and self.actual[each.node] == 0 for each in scale)


class Scales:
    def __init__(self, recipe: Recipe) -> None:
        self.counts = recipe.counts
        self._branches = recipe.branches
        self._dims = recipe.dims
        self._counting = Program(self.counts)
        self._passed = list(recipe.passed), Program(recipe.passed.values())
        self._deriving = [Program(each.derived, self.counts) for each in recipe.branches]
        nodes = self._counting.nodes
        self.fields = {each.arguments[0] for each in nodes if each.operation is Source.DATA}
        self._outside = [_outside_tensors(each) for each in recipe.branches]
        self.symbols = {symbol.name for each in nodes for symbol in each.free_sizes}

    def count(
        self, microbatches: Sequence[tuple[Mapping[str, torch.Tensor], Point]]
    ) -> list[Counts]:
        """It waits for the device at most once."""
        found = []
        for fields, point in microbatches:
            device = next((fields[name].device for name in self.fields), _CPU)
            found.append(self._counting.run(fields, point, device))
        tensors = [v.reshape(()) for each in found for v in each if isinstance(v, torch.Tensor)]
        numbers = iter(torch.stack([each.double() for each in tensors]).tolist() if tensors else ())
        return [
            tuple(next(numbers) if isinstance(v, torch.Tensor) else float(v) for v in each)
            for each in found
        ]

    def uses_own_tensors(self, branch: int, used: Mapping[int, torch.Tensor]) -> bool:
        """Whether these tensors, by their ids, include the counts' own, such as class weights."""

        def is_used(node: Node) -> bool:
            own = node.arguments[0]()
            if not isinstance(node.keywords["identity"], str):
                return id(own) in used
            # It is made anew each time. A call that makes it has its numbers among its constants.
            alike = (x for x in used.values() if x.is_cpu and x.dtype == own.dtype)
            return bool(node.part_of) or any(map(own.equal, alike))

        return all(map(is_used, self._outside[branch]))

    def are_as_counted(
        self, passed: Sequence[torch.Tensor], fields: Mapping[str, torch.Tensor], point: Point
    ) -> bool:
        """Whether the layers gave the loss the masks that were counted. It waits for the device."""
        places, program = self._passed
        expected = program.run(fields, point, passed[0].device) if places else []
        return all(torch.equal(passed[at], each) for at, each in zip(places, expected, strict=True))

    def derive(self, branch: int, counts: Counts) -> Derived:
        values = {
            node.key: min(value, 1) if node.dtype == torch.bool else value
            for node, value in zip(self.counts, counts, strict=True)
        }
        wanted = self._branches[branch].derived
        if not all(each.key in values for each in wanted):
            given = (
                torch.full([1] * len(node.shape), value, dtype=_wide(node), device=_CPU)
                for node, value in zip(self.counts, counts, strict=False)
            )
            dims: Any = {
                name: values[each.key] / (counts[0] or 1) for name, each in self._dims.items()
            }
            results = self._deriving[branch].run({}, dims, _CPU, given)
            values |= {node.key: float(each) for node, each in zip(wanted, results, strict=True)}
        return Derived(self._branches[branch], values)

    def branch_of(self, totals: Counts) -> int | None:
        indices = range(len(self._branches))
        return next((each for each in indices if self.derive(each, totals).takes_branch), None)

    def adjust(self, index: int, counts: Counts, totals: Counts) -> Adjusted:
        """A microbatch may have none of what the batch has. Then the loss gets the batch's counts.

        So it takes the batch's branch, and does not divide by zero.
        """
        branch, actual = self._branches[index], self.derive(index, counts)
        as_it_is = Adjusted(actual, actual, self._follows(index, actual, counts))
        scales = (s for each in branch.results for s in each.scales if not as_it_is.is_empty(s))
        if as_it_is.follows and all(is_usable(actual.of(each)) for each in scales):
            return as_it_is
        calls = [branch.calls_of_counts.get(each.key, ()) for each in self.counts]
        changed = tuple(totals[at] if keys else counts[at] for at, keys in enumerate(calls))
        replace = {key: totals[at] for at, keys in enumerate(calls) for key in keys}
        seen = self.derive(index, changed)
        if self._follows(index, seen, changed):
            return Adjusted(actual, seen, True, replace)
        if shorter := self._shorter(branch, as_it_is, counts):
            return Adjusted(actual, actual, True, shorter=shorter)
        return Adjusted(actual, seen, False, replace)

    def _shorter(self, branch: Branch, as_it_is: Adjusted, counts: Counts) -> Result | None:
        """As under `if len(chosen) > 0:`, where no call can be made to return another count."""
        taken = self.branch_of(counts)
        if taken is None:
            return None
        own = self._branches[taken]
        left = [key for key, scale in branch.added if not (scale and as_it_is.is_empty(scale))]
        is_part = left == [key for key, _ in own.added] and own.keys[1:] == branch.keys[1:]
        loss, whole = own.results[0], branch.results[0]
        fits = whole.tail and {*loss.scales[bool(loss.tail) :]} <= {*whole.scales[1:]}
        return loss if is_part and fits else None

    def _follows(self, index: int, derived: Derived, counts: Counts) -> bool:
        taken = index if derived.takes_branch else self.branch_of(counts)
        return taken is not None and self._branches[taken].keys == self._branches[index].keys


def _outside_tensors(branch: Branch) -> list[Node]:
    return [each for each in Program(branch.derived).nodes if each.operation is Source.OUTSIDE]


def is_usable(scale: float) -> bool:
    return math.isfinite(scale) and scale != 0


def _wide(node: Node) -> torch.dtype:
    return torch.bool if node.dtype == torch.bool else torch.float64
