"""Finds the expression that gives a size, from its values in a few runs."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import sympy
from torch.utils._sympy.functions import FloorDiv

from ppc._base.expressions import ROWS, Expr, Point, evaluate, symbol


def fit(sizes: Sequence[int], points: Sequence[Point], guesses: Mapping[int, str]) -> Expr | None:
    """`guesses` has, by its value, each dimension that could not be varied."""
    if len(set(sizes)) == 1:
        return symbol(guesses[sizes[0]]) if sizes[0] in guesses else sympy.Integer(sizes[0])
    for expr in _candidates(sizes, points):
        if all(evaluate(expr, point) == size for size, point in zip(sizes, points, strict=True)):
            return expr
    return None


def _candidates(sizes: Sequence[int], points: Sequence[Point]) -> Iterator[Expr]:
    names = list(points[0])
    yield from map(symbol, names)
    for name in names:
        yield from _lines(list(map(Fraction, sizes)), points, name)
    for other in names:  # as with the rows and the length in one axis
        if all(point[other] for point in points):
            shares = [Fraction(size, x[other]) for size, x in zip(sizes, points, strict=True)]
            for name in names:
                yield from (symbol(other) * each for each in _lines(shares, points, name))
    for first in names:
        for second in (each for each in names if each > first and ROWS.name not in (first, each)):
            yield symbol(first) + symbol(second) + sizes[0] - points[0][first] - points[0][second]


def _lines(sizes: list[Fraction], points: Sequence[Point], name: str) -> Iterator[Expr]:
    pairs = sorted({point[name]: size for size, point in zip(sizes, points, strict=True)}.items())
    if len(pairs) < 2:
        return
    (low, first), (high, last) = pairs[0], pairs[-1]
    slope = (last - first) / (high - low)
    offset = (first - slope * low) * slope.denominator
    # A line goes through any two points, so it needs a third, unless it starts from zero.
    if slope > 0 and offset.denominator == 1 and (len(pairs) > 2 or not offset):
        yield FloorDiv(slope.numerator * symbol(name) + int(offset), slope.denominator)
