"""Finds the sizes for which a layer works, and what it returns for them.

One run on symbolic sizes speaks for all sizes that take the same path through the layer's code,
and PyTorch records the conditions of that path. The prover then picks sizes that no path covers
yet, until there are none. Most layers have two paths, since a size of 1 is always special.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import sympy

from ppc._base.errors import Error, Location, fault
from ppc._base.expressions import (
    ROWS,
    Domain,
    Expr,
    Point,
    Select,
    describe,
    equal,
    evaluate,
    is_expressible,
    symbol,
    to_text,
)
from ppc._base.values import Values
from ppc._costs.costs import EstimatedCost
from ppc._fakes.failures import describe_error, diagnose, is_about_arity
from ppc._fakes.fake_run import Call, Path, concrete_shapes, run_on_fakes, same_structure
from ppc._state.containers import Slot

_MANY_PATHS = 16  # Past this, the layer seems to take a path for each row count.
_PATHS_PER_ROW = 3


@dataclass(frozen=True)
class Refusal:
    """Sizes for which a layer does not work, and the reason."""

    condition: Expr
    reason: str
    location: Location


@dataclass(frozen=True)
class Signature:
    unpack: bool
    outputs: Values
    accepts: Expr
    refusals: tuple[Refusal, ...]
    row_limit: int | None  # Larger microbatches were not looked at.
    cost: EstimatedCost
    writes_input: bool
    runs: tuple[tuple[Point, frozenset[Slot]], ...]  # on each good path, with what it wrote to


def read_signature(call: Call, domain: Domain, typical: Point, max_rows: int) -> Signature:
    failures = []
    for unpack in call.layer.ways_to_call(call.inputs.layout):
        attempt = replace(call, unpack=unpack)
        paths, row_limit = _explore(attempt, domain, typical, max_rows)
        usual = next((path for path in paths if path.outputs), paths[0])
        if usual.outputs:
            searched = domain.where(sympy.Le(ROWS, row_limit)) if row_limit else domain
            return _summarize(attempt, paths, searched, row_limit)
        failures.append((attempt, paths[0]))
    raise diagnose(*failures[0]) from failures[0][1].error


def first_point(domain: Domain, typical: Point) -> Point | None:
    return typical if domain.contains(typical) else domain.find(ROWS >= 2) or domain.find()


def _explore(
    call: Call, domain: Domain, typical: Point, max_rows: int
) -> tuple[list[Path], int | None]:
    paths: list[Path] = []
    point = first_point(domain, typical)
    while point is not None:
        if len(paths) >= _MANY_PATHS and point["b"] > max_rows:
            return paths, max_rows
        if len(paths) >= _MANY_PATHS + _PATHS_PER_ROW * max_rows:
            return _give_up(call, paths), None
        path = run_on_fakes(call, point)
        if is_about_arity(call, path) and not any(each.outputs for each in paths):
            return [path], None
        paths.append(_simplified(path, domain))
        point = domain.find(*(sympy.Not(path.condition) for path in paths))
    return paths, None


def _give_up(call: Call, paths: list[Path]) -> list[Path]:
    if not any(path.outputs for path in paths):
        return paths
    raise fault(
        "undecided",
        f"the layer took a path of its own for each of {len(paths)} sizes, such as "
        f"{describe(paths[-1].point)}, so not all can be tried",
        "keep x.shape[i] away from len(), int(), range(), math and torch.tensor; or narrow the "
        "ppc.Dim; or under `if ppc.is_capturing():` use simpler code that gives the same types",
        call.layer.location,
    )


def _simplified(path: Path, domain: Domain) -> Path:
    """Drops each condition that the others imply, the longest first."""
    kept = sorted(path.conditions, key=lambda each: len(str(each)))
    for condition in reversed(kept[:]):
        others = [each for each in kept if each is not condition]
        if domain.implies(condition, *others):
            kept = others
    return replace(path, conditions=tuple(kept))


def _summarize(call: Call, paths: list[Path], domain: Domain, row_limit: int | None) -> Signature:
    returning = {index: path.outputs for index, path in enumerate(paths) if path.outputs}
    usual = min(returning, key=lambda index: 1 in paths[index].point.values())
    reasons = {index: describe_error(path) for index, path in enumerate(paths) if path.error}
    if call.target.types:
        reasons = {index: f"{text} (y is {call.target})" for index, text in reasons.items()}
    for index, outputs in returning.items():
        if not same_structure(outputs, returning[usual]):
            at = describe(paths[index].point)
            reasons[index] = f"at {at} it returns {outputs}, and not {returning[usual]}"
    good = [paths[usual]] + [paths[i] for i in returning if i != usual and i not in reasons]
    for path in _broadcasts_of_one_row(good, domain):
        good.remove(path)
        reasons[paths.index(path)] = "it broadcasts a single row to its fixed row count"
    refusals = tuple(
        Refusal(paths[index].condition, reason, call.layer.location_of(paths[index].error))
        for index, reason in reasons.items()
    )
    cost = EstimatedCost(tuple((p.condition, p.usage) for p in good if p.usage), call.device)
    outputs = _merge_outputs(call, good, domain)
    accepts = _accepted(good, refusals, domain)
    writes = any(path.writes_input for path in good)
    runs = tuple((path.point, path.writes) for path in good)
    return Signature(call.unpack, outputs, accepts, refusals, row_limit, cost, writes, runs)


def _broadcasts_of_one_row(good: list[Path], domain: Domain) -> list[Path]:
    """A layer with state for 8 rows also runs on one row, but answers as if there were 8."""
    single = [path for path in good if path.point["b"] == 1]
    others = [path for path in good if path.point["b"] > 1]
    rows = domain.only_value("b", sympy.Or(*(path.condition for path in others)))
    if rows is None or domain.implies(sympy.Or(sympy.Eq(ROWS, 1), sympy.Eq(ROWS, rows))):
        return []
    usual = others[0].outputs
    return [
        path
        for path in single
        if path.outputs
        and usual
        and concrete_shapes(path.outputs, path.point)
        == concrete_shapes(usual, {**path.point, "b": rows})
    ]


def _accepted(good: list[Path], refusals: tuple[Refusal, ...], domain: Domain) -> Expr:
    if not refusals:
        return sympy.true
    listed = sympy.Or(*(path.condition for path in good))
    unrefused = sympy.And(*(sympy.Not(each.condition) for each in refusals))
    # A refusal's conditions end where the layer raised, so they may cover too much.
    exact = domain.implies(unrefused, listed)
    return min(listed, unrefused, key=lambda each: len(str(each))) if exact else listed


def _merge_outputs(call: Call, good: list[Path], domain: Domain) -> Values:
    returned = [path.outputs for path in good if path.outputs]
    given = [size for each in call.inputs.types for size in each.sizes]
    types = []
    for member, usual in enumerate(returned[0].types):
        by_axis = zip(*(values.types[member].sizes for values in returned), strict=True)
        sizes = [_merge_size(list(zip(good, each, strict=True)), given, domain) for each in by_axis]
        types.append(replace(usual, sizes=tuple(sizes)))
    return Values(returned[0].layout, tuple(types))


def _merge_size(cases: list[tuple[Path, Expr]], given: list[Expr], domain: Domain) -> Expr:
    """One expression that is proved to fit every path, or else a choice between them."""
    guesses = filter(is_expressible, dict.fromkeys(_guesses(cases, given)))
    # A quotient such as b / (b / 2) hides the rows, and may be undefined where the layer fails.
    for guess in sorted(guesses, key=lambda each: "/" in to_text(each)):
        if _fits(guess, cases, domain):
            return guess
    merged = cases[0][1]
    for path, size in cases[1:]:
        if not domain.implies(equal(cases[0][1], size), path.condition):
            merged = Select(path.condition, size, merged)
    return merged


def _fits(guess: Expr, cases: list[tuple[Path, Expr]], domain: Domain) -> bool:
    try:
        return all(
            evaluate(guess, path.point) == evaluate(size, path.point) for path, size in cases
        ) and all(domain.implies(equal(guess, size), path.condition) for path, size in cases)
    except (Error, ZeroDivisionError):  # The solver gave up, or the guess is undefined.
        return False


def _guesses(cases: list[tuple[Path, Expr]], given: list[Expr]) -> Iterator[Expr]:
    yield from dict.fromkeys(size for _, size in cases)
    yield from given
    usual, size = cases[0]
    yield sympy.Integer(evaluate(size, usual.point))
    for name, value in usual.point.items():
        yield size * symbol(name) / value
        yield sympy.Integer(evaluate(size, usual.point)) * symbol(name) / value
        yield size + symbol(name) - value
