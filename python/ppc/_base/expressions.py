"""Sizes and conditions as SymPy expressions: their text in a model, their values, and proofs."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import sympy
import torch

from ppc._base import core

Expr: TypeAlias = Any
Point: TypeAlias = Mapping[str, int]


def symbol(name: str) -> Expr:
    """SymPy takes it to be positive. Where a size may be 0, compare it with `equal`."""
    return sympy.Symbol(name, integer=True, positive=True)


def equal(x: Expr, y: Expr) -> Expr:
    """As `sympy.Eq`, which would rule out that a size is 0."""
    sides = [sympy.sympify(each) for each in (x, y)]
    sizes = {each for side in sides for each in side.free_symbols} - {ROWS}
    from_zero = {each: sympy.Symbol(each.name, integer=True, nonnegative=True) for each in sizes}
    return sympy.Eq(*(side.xreplace(from_zero) for side in sides))


ROWS = symbol("b")
MAX_ROWS = 1 << 24  # as in ppc/schemas/limits.h


class Select(sympy.Function):
    """`condition ? x : y`. SymPy's own Piecewise would rewrite the condition."""

    is_integer = True

    @classmethod
    def eval(cls, condition: Expr, x: Expr, y: Expr) -> Expr:
        return x if condition is sympy.true else y if condition is sympy.false else None


class InexpressibleError(Exception):
    """The model format has no such operation: a square root, for instance."""


# By the names of SymPy's and PyTorch's classes: the sign in a model, and the Python operation.
_OPERATORS: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "Add": ("+", operator.add),
    "Mul": ("*", operator.mul),
    "FloorDiv": ("/", operator.floordiv),
    "CleanDiv": ("/", operator.floordiv),
    "Mod": ("%", operator.mod),
    "PythonMod": ("%", operator.mod),
    "Equality": ("==", operator.eq),
    "Unequality": ("!=", operator.ne),
    "StrictLessThan": ("<", operator.lt),
    "LessThan": ("<=", operator.le),
    "StrictGreaterThan": (">", operator.gt),
    "GreaterThan": (">=", operator.ge),
    "And": ("&&", lambda x, y: bool(x) and bool(y)),
    "Or": ("||", lambda x, y: bool(x) or bool(y)),
    "Min": ("min", torch.sym_min),
    "Max": ("max", torch.sym_max),
}


def _operation(expr: Expr) -> tuple[str, tuple[Expr, ...]]:
    kind = type(expr).__name__
    if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
        return "Mul", (expr.args[0],) * int(expr.args[1])
    if kind not in _OPERATORS and kind not in ("Not", "Select"):
        raise InexpressibleError(str(expr))
    return kind, expr.args


def to_text(expr: Expr, nested: bool = False) -> str:
    if expr.is_Integer or expr.is_Symbol:
        return str(expr)
    if expr in (sympy.true, sympy.false):
        return str(int(bool(expr)))
    kind, operands = _operation(expr)
    parts = [to_text(each, nested=True) for each in operands]
    if kind in ("Min", "Max"):
        return functools.reduce(lambda x, y: f"{kind.lower()}({x}, {y})", parts)
    if kind == "Not":
        text = f"!{parts[0]}"
    elif kind == "Select":
        text = "{} ? {} : {}".format(*parts)
    else:
        text = f" {_OPERATORS[kind][0]} ".join(parts)
    return f"({text})" if nested else text


def is_expressible(expr: Expr) -> bool:
    try:
        to_text(expr)
    except InexpressibleError:
        return False
    return True


def evaluate(expr: Expr, values: Mapping[str, Any]) -> Any:
    """The values may be PyTorch's symbolic integers, which then record each branch taken."""
    if expr.is_Integer:
        return int(expr)
    if expr.is_Symbol:
        return values[expr.name]
    if expr in (sympy.true, sympy.false):
        return bool(expr)
    kind, operands = _operation(expr)
    if kind == "Not":
        return not evaluate(operands[0], values)
    if kind == "Select":
        return evaluate(operands[1 if evaluate(operands[0], values) else 2], values)
    return functools.reduce(_OPERATORS[kind][1], (evaluate(each, values) for each in operands))


def product(sizes: tuple[Expr, ...]) -> Expr:
    return math.prod(sizes, start=sympy.Integer(1))


def describe(point: Point) -> str:
    return ", ".join(f"{name} = {value}" for name, value in point.items())


@dataclass(frozen=True)
class Domain:
    """The values that `b` and the other symbols may take. The verifier's prover searches it."""

    ranges: tuple[tuple[str, int, int], ...]  # `b` comes first
    conditions: tuple[Expr, ...] = ()
    prover: core.Prover = field(default_factory=core.Prover, compare=False)

    def find(self, *conditions: Expr) -> Point | None:
        """The smallest point at which the conditions hold."""
        texts = [to_text(each) for each in (*self.conditions, *conditions)]
        found = self.prover.find(self.ranges, texts)
        return None if found is None else {name: found[name] for name, _, _ in self.ranges}

    def implies(self, claim: Expr, *given: Expr) -> bool:
        return claim is sympy.true or self.find(*given, sympy.Not(claim)) is None

    def only_value(self, name: str, *given: Expr) -> int | None:
        point = self.find(*given)
        if point is None or not self.implies(equal(symbol(name), point[name]), *given):
            return None
        return point[name]

    def contains(self, point: Point) -> bool:
        return all(low <= point[name] <= high for name, low, high in self.ranges) and all(
            evaluate(each, point) for each in self.conditions
        )

    def where(self, condition: Expr) -> "Domain":
        if condition is sympy.true:
            return self
        return replace(self, conditions=(*self.conditions, condition))
