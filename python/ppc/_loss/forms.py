"""Says how each value in a loss's graph changes when a batch is cut into microbatches.

A loss can be put together from microbatches if it is a sum of terms, and each term is a sum over
the rows times a scale. A scale is a product of counts, and of functions of counts. A count is a
sum over the rows too, but one that needs only the data, so it is known before the step begins.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import sympy
import torch

from ppc._base.expressions import ROWS
from ppc._loss import rows
from ppc._loss.graph import IRREGULAR, Node, Source, size_node
from ppc._loss.rows import ANY_ORDER, Obstacle, Order


class Kind(Enum):
    FIXED = auto()  # the same for any batch
    BY_ROW = auto()  # Each element follows from one row.
    POSITIONS = auto()  # Each element says where a row is.
    TOTAL = auto()  # a sum over the rows, times its scale
    TERMS = auto()  # a sum of totals that differ in their scales
    STATISTIC = auto()  # any other value of the whole batch


@dataclass(frozen=True)
class Factor:
    node: Node
    power: int
    own: bool = False  # It counts the very terms of the sum, which is empty where this is zero.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Factor) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[int, int, bool]:
        return self.node.key, self.power, self.own and self.node.operation is not Source.SIZE


Scale = tuple[Factor, ...]
PER_ROW: Scale = (Factor(size_node(ROWS), -1),)


@dataclass(frozen=True)
class Form:
    kind: Kind
    scale: Scale | None = ()  # None for a function of counts that is no total
    order: Order = ANY_ORDER
    known: bool = False  # It needs only the data.
    literal: bool = False  # It needs nothing but counts.
    smooth: bool = False  # It can carry a gradient.
    obstacle: Obstacle | None = None

    @property
    def is_counted(self) -> bool:
        """One number that follows from counts."""
        return self.literal and self.kind is not Kind.FIXED


_PASS_ON = {  # They are linear in their first argument, and keep its zeros.
    *rows.RESHAPES,
    *("clone", "detach", "_to_copy", "neg", "permute", "transpose", "t", "expand", "select"),
    *("slice", "index", "masked_select", "sum", "nan_to_num", "gather", "unbind", "WRITTEN"),
}
_ADDS = {"add", "sub", "rsub", "stack", "cat"}
_WRITES = {"copy", "WRITTEN"}  # Some of what was there may stay beside the new value.
_PRODUCTS = {"mul", "dot", "mv", "mm", "bmm"}
_TOTALS = {"sum", "nansum", "count_nonzero", "dot", "mv", "mm", "bmm"}
_CASTS = {*rows.RESHAPES, "clone", "detach", "_to_copy"}
_SIZE = Form(Kind.TOTAL, known=True, literal=True)


class Forms:
    def __init__(self, nodes: list[Node]) -> None:
        self._forms: dict[Node, Form] = {}
        self.counts: set[Node] = set()
        self._as_factors: set[tuple[Node, Node]] = set()  # a node, and the input that scales it
        for node in nodes:  # In order, so that no call goes deep.
            self[node]

    def __getitem__(self, node: Node) -> Form:
        if node not in self._forms:
            self._forms[node] = self._read(node)
        return self._forms[node]

    def summands(self, results: list[Node]) -> set[int]:
        """The keys of the counts that enter these other than through their scales."""
        found, open_nodes = set(), list(results)
        while open_nodes:
            if (node := open_nodes.pop()) not in found:
                found.add(node)
                open_nodes += (each for each in node.inputs if (node, each) not in self._as_factors)
        return {each.key for each in found & self.counts}

    def _read(self, node: Node) -> Form:
        if node.operation is Source.SIZE:
            self.counts.add(node)
            return _SIZE
        if node.operation in (Source.DATA, Source.OUTPUT, Source.OUTSIDE):
            return _form_of_source(node)
        operands = node.inputs
        inputs = [self[each] for each in operands]
        obstacles = [each.obstacle for each in inputs if each.obstacle]
        regular = not node.is_random and not _is_irregular(node)
        known = regular and all(self[each].known for each in (*operands, *node.sized_by.values()))
        literal = known and all(each.literal for each in inputs) and _is_one_number(node)
        try:
            form = self._apply(node, operands)
        except Obstacle as obstacle:
            has_rows = bool(rows.axes_of(node))
            form = Form(Kind.BY_ROW if has_rows else Kind.STATISTIC)
            if literal:
                form = Form(Kind.TOTAL, scale=None)
            elif not node.in_layers or (obstacle.is_doubt and not has_rows):
                obstacles.append(obstacle.at(node))
            else:  # A layer may mix rows: its microbatches then count as one process adds them up.
                known = False
        is_sum = form.scale == () or node.name == "any"
        is_count = known and not literal and form.kind is Kind.TOTAL and is_sum
        if is_count and _is_one_number(node) and any(map(_has_rows, inputs)):
            self.counts.add(node)
            literal = True
        elif form.kind in (Kind.TOTAL, Kind.TERMS) and not literal:
            known = False  # Its value on one microbatch is not what the whole batch has.
        worst = max(obstacles, key=lambda each: (each.needs_count, each.is_doubt), default=None)
        if worst and form.kind is Kind.TOTAL and sum(each.power for each in form.scale or ()) < -1:
            form = Form(
                Kind.STATISTIC
            )  # A mean over pairs of rows, which has none across microbatches.
        smooth = node.dtype.is_floating_point and node.name != "detach"
        smooth = smooth and any(each.smooth for each in inputs)
        return replace(form, known=known, literal=literal, smooth=smooth, obstacle=worst)

    def _apply(self, node: Node, operands: list[Node]) -> Form:
        inputs = [self[each] for each in operands]
        if node.operation is Source.NUMBER:
            return self._number(node)
        if _is_irregular(node):
            raise Obstacle("computes with its number of rows other than as a factor")
        if all(each.kind is Kind.FIXED for each in inputs):
            return self._made_of_constants(node)
        if node.name == "any" and inputs[0].known and _is_one_number(node):
            self._unscaled(inputs)
            return Form(Kind.TOTAL, scale=None)
        scale = self._scale(node, operands)
        if by_row := [each for each in operands if _has_rows(self[each])]:
            return self._over_rows(node, by_row, scale)
        if rows.axes_of(node):
            raise Obstacle("spreads a value of the whole batch over the rows")
        if isinstance(scale, Kind):
            return Form(scale)
        return Form(Kind.TOTAL, scale)

    def _made_of_constants(self, node: Node) -> Form:
        if not rows.axes_of(node):
            return Form(Kind.FIXED)
        if rows.counts_from_zero(node):
            return Form(Kind.POSITIONS)
        return Form(Kind.BY_ROW, order=rows.order_of_constants(node))

    def _over_rows(self, node: Node, by_row: list[Node], scale: Scale | Kind) -> Form:
        totals = [self[each] for each in node.inputs if self[each].kind in (Kind.TOTAL, Kind.TERMS)]
        multiplies = node.name in (*_PRODUCTS, "div", "where", "masked_fill")
        if isinstance(scale, Kind) or not all(each.is_counted and multiplies for each in totals):
            raise Obstacle("gives each row a value of the whole batch")
        orders = {each: self[each].order for each in by_row}
        positions = {each for each in by_row if self[each].kind is Kind.POSITIONS}
        if node.name == "nonzero":
            return Form(Kind.POSITIONS, order=rows.selected(by_row[0]))
        if positions and node.name in (*_CASTS, "unbind", "select", "expand", "t", "transpose"):
            return Form(Kind.POSITIONS, order=orders[by_row[0]])
        if rows.axes_of(node):
            return Form(Kind.BY_ROW, scale, rows.follow(node, orders, positions))
        adds_sizes = node.name == "linalg_vector_norm" and node.named["ord"] == 1
        if not (node.name in _TOTALS or adds_sizes) or positions:
            raise rows.unknown_or_mixing(node)
        rows.common(orders.values())
        return Form(Kind.TOTAL, scale)

    def _scale(self, node: Node, operands: list[Node]) -> Scale | Kind:
        """Of the result; or its kind, where that has no one scale."""
        inputs = [self[each] for each in operands]
        if all(each.kind not in (Kind.TOTAL, Kind.TERMS) and not each.scale for each in inputs):
            on_rows = any(map(_has_rows, inputs))
            return () if on_rows else Kind.STATISTIC
        rounds = node.named.get("rounding_mode") if node.name == "div" else None
        if node.name in _PRODUCTS or (node.name == "div" and rounds is None):
            return self._product(node)
        if node.name in _ADDS or (node.name in _WRITES and not any(map(_has_rows, inputs))):
            return self._sum(node, operands)
        if node.name in ("where", "masked_fill"):
            return self._choice(node)
        loses = inputs[0].smooth and not node.dtype.is_floating_point
        if node.name in _PASS_ON and not loses:
            self._unscaled(inputs[1:])
            return self._scale_of(inputs[0])
        raise Obstacle(f"applies `{node.name}` to a value of the whole batch")

    def _scale_of(self, form: Form) -> Scale | Kind:
        if form.scale is None:
            raise Obstacle("adds a function of counts")
        return form.kind if form.kind in (Kind.TERMS, Kind.STATISTIC) else form.scale

    def _unscaled(self, inputs: list[Form]) -> Scale:
        if any(each.kind in (Kind.TOTAL, Kind.TERMS) or each.scale for each in inputs):
            raise Obstacle("gives each row a value of the whole batch")
        return ()

    def _product(self, node: Node) -> Scale | Kind:
        first, second = (each if isinstance(each, Node) else None for each in node.arguments[:2])
        power = -1 if node.name == "div" else 1
        if second and self[second].is_counted:
            self._as_factors.add((node, second))
            return self._times(first, self._factors(second, power, node.is_mean))
        if first and self[first].is_counted and power == 1 and second:
            self._as_factors.add((node, first))
            return self._times(second, self._factors(first, 1))
        varying = [each for each in (first, second) if each and self[each].kind is not Kind.FIXED]
        divisor = self[second] if second and power == -1 else Form(Kind.FIXED)
        if divisor.kind in (Kind.TOTAL, Kind.TERMS) or divisor.scale:
            if divisor.smooth or divisor.known:
                raise Obstacle("divides by a value of the whole batch")
            if second and not _is_one_number(second):
                raise Obstacle("divides by several counts at once, not by one for each term", True)
            raise Obstacle(
                "divides by a count that does not follow from the data alone", True, True
            )
        if len(varying) == 1:
            return self._scale_of(self[varying[0]])
        if not all(_has_rows(self[each]) for each in varying):
            raise Obstacle("multiplies by a value of the whole batch")
        return _joined(self[varying[0]].scale or (), self[varying[1]].scale or ())

    def _times(self, node: Node | None, factors: Scale) -> Scale | Kind:
        form = self[node] if node else Form(Kind.FIXED)
        if form.kind is Kind.STATISTIC:
            return Kind.STATISTIC
        scale = PER_ROW if form.kind is Kind.FIXED else self._scale_of(form)
        if isinstance(scale, Kind):
            raise Obstacle("scales a sum of different kinds of mean by a further count", True)
        return _joined(scale, factors)

    def _factors(self, node: Node, power: int, own: bool = False) -> Scale:
        """Constant factors are left out, so that equal kinds of mean have equal scales."""
        if node.name in _CASTS and node.dtype != torch.bool and not _rounds(node):
            return self._factors(node.arguments[0], power, own)
        if node.name == "reciprocal":
            return self._factors(node.arguments[0], -power)
        if node.name == "mul" and not isinstance(node.arguments[1], Node):
            return self._factors(node.arguments[0], power, own)
        if own and _counts_elements(node):
            self.counts.add(node)
        elif node.operation is Source.NUMBER and (powers := _powers(node)) is not None:
            found = (self._factors(each, power * n, own) for each, n in powers.items())
            return _joined(*found)
        return (Factor(node, power, own),)

    def _sum(self, node: Node, operands: list[Node]) -> Scale | Kind:
        inputs = [self[each] for each in operands if not is_zero(each)]
        adds_number = node.name in ("add", "sub", "rsub") and _is_other_number(node.arguments[1])
        if any(map(_has_rows, inputs)):
            scales = {each.scale if _has_rows(each) else None for each in inputs}
            if len(scales) > 1 or adds_number or None in scales:
                raise Obstacle("gives each row a value of the whole batch")
            return inputs[0].scale or ()
        constant = (Kind.FIXED, Kind.STATISTIC)
        found = [PER_ROW if each.kind in constant else self._scale_of(each) for each in inputs]
        found += [PER_ROW] * adds_number
        # With label smoothing it counts its labels twice, in two ways.
        if len(set(found)) == 1 or node.part_of == "cross_entropy":
            return found[0]
        if node.in_layers:
            if all(not isinstance(each, Kind) and _is_mean_of_sizes(each) for each in found):
                return PER_ROW
            raise Obstacle("gets a sum of different kinds of mean from a layer", True, True)
        if any(each.operation is Source.NUMBER for each in operands):
            raise Obstacle("adds a Python number that depends on the batch")
        return Kind.TERMS

    def _choice(self, node: Node) -> Scale | Kind:
        """Between a value and zero: by a mask, or by whether there is anything to count."""
        condition, *options = node.arguments[:3]
        if node.name == "masked_fill":
            options[0], condition = condition, options[0]
        kept = [each for each in options if not is_zero(each)]
        if len(kept) != 1 or not isinstance(kept[0], Node):
            raise Obstacle("chooses by a value of the whole batch")
        if self[condition].is_counted:
            self._as_factors.add((node, condition))
            # Zero where it is false, which is a factor like any other.
            flipped = (kept[0] is options[0]) == (node.name == "masked_fill")
            negation = Node(torch.ops.aten.logical_not.default, (condition,), dtype=torch.bool)
            negation.position = node.position - 0.25
            return self._times(kept[0], (Factor(negation if flipped else condition, 1),))
        self._unscaled([self[condition]])
        return self._scale_of(self[kept[0]])

    def _number(self, node: Node) -> Form:
        expr, _, bound = node.arguments
        if expr.has(IRREGULAR):
            raise Obstacle("computes with its number of rows other than as a factor")
        varying = [each for each in bound if self[each].kind is not Kind.FIXED]
        if not varying:
            return Form(Kind.FIXED)
        powers = _powers(node) or {}
        totals = [each for each in varying if not self[each].is_counted]
        totals = totals or [each for each in varying if powers.get(each) == 1][:1]
        if len(totals) != 1 or powers.get(totals[0]) != 1:
            raise Obstacle("computes with a Python number that depends on the whole batch")
        self._as_factors |= {(node, each) for each in varying if each is not totals[0]}
        others = (self._factors(each, powers[each]) for each in varying if each is not totals[0])
        scale = self._times(totals[0], _joined(*others))
        return Form(scale) if isinstance(scale, Kind) else Form(Kind.TOTAL, scale)


def _form_of_source(node: Node) -> Form:
    axes = rows.axes_of(node)
    if node.operation is Source.OUTSIDE:
        if axes:
            doubt = Obstacle("uses a tensor that came from no operation of PyTorch's", True)
            return Form(Kind.BY_ROW, obstacle=doubt.at(node))
        known = node.arguments[0] is not None
        return Form(Kind.FIXED, known=known, literal=known and _is_one_number(node))
    order = Order(inner=sympy.Integer(1)) if axes and node.shape[axes[0]] == ROWS else ANY_ORDER
    if node.operation is Source.DATA:
        return Form(Kind.BY_ROW if axes else Kind.FIXED, order=order, known=True)
    smooth = node.arguments[1]
    if axes:
        return Form(Kind.BY_ROW, order=order, smooth=smooth)
    doubt = Obstacle("takes a value of the whole batch from the layers", needs_count=True)
    return Form(Kind.STATISTIC, smooth=smooth, obstacle=doubt)


def _has_rows(form: Form) -> bool:
    return form.kind in (Kind.BY_ROW, Kind.POSITIONS)


def _is_one_number(node: Node) -> bool:
    return all(size == 1 for size in node.shape)


def _is_irregular(node: Node) -> bool:
    values = torch.utils._pytree.tree_leaves((node.arguments, node.keywords, node.shape))
    return any(each is IRREGULAR for each in values)


def _rounds(node: Node) -> bool:
    return node.inputs[0].dtype.is_floating_point and not node.dtype.is_floating_point


def is_zero(value: Any) -> bool:
    if not isinstance(value, Node):
        return bool(value == 0)
    if value.name in (*_CASTS, "select", "slice"):
        return is_zero(value.arguments[0])
    if value.name in ("full", "scalar_tensor"):
        return is_zero(value.arguments[-1])
    return value.name in ("zeros", "zeros_like", "new_zeros")


def _is_other_number(value: Any) -> bool:
    return not isinstance(value, Node) and value != 0


def _is_mean_of_sizes(scale: Scale) -> bool:
    return [(each.node.operation, each.power) for each in scale] == [(Source.SIZE, -1)]


def _powers(number: Node) -> dict[Node, int] | None:
    """If it is a constant times a product of its nodes."""
    expr, symbols, nodes = number.arguments
    if not isinstance(expr, sympy.Expr):
        return None
    powers = expr.as_independent(*symbols, as_Add=False)[1].as_powers_dict()
    if powers.keys() != set(symbols) or not all(each.is_Integer for each in powers.values()):
        return None
    return {node: int(powers[each]) for each, node in zip(symbols, nodes, strict=True)}


def _counts_elements(node: Node) -> bool:
    """Whether it is a count of selected rows times a length that microbatches may differ in."""
    is_number = node.operation is Source.NUMBER and bool(node.free_sizes)
    return is_number and list((_powers(node) or {}).values()) == [1]


def _joined(*scales: Scale) -> Scale:
    """Sizes cancel. Other counts do not, since they may be zero."""
    factors = [each for scale in scales for each in scale]
    for factor in [each for each in factors if each.node.operation is Source.SIZE]:
        inverse = replace(factor, power=-factor.power)
        if factor in factors and inverse in factors:
            factors.remove(factor)
            factors.remove(inverse)
    return tuple(factors)
