"""Follows the rows of a batch through one operation, and notices when it mixes them."""

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import sympy
import torch

from ppc._base.errors import Location
from ppc._base.expressions import MAX_ROWS, ROWS, Expr
from ppc._loss.graph import IRREGULAR, Node, Source

RESHAPES = ("view", "_reshape_alias", "squeeze", "unsqueeze", "alias")
# Beside those that PyTorch tags as pointwise, and the random ones.
_ELEMENTWISE = {
    *("clone", "detach", "_to_copy", "copy", "fill", "expand", "permute", "transpose", "t"),
    *("masked_fill", "where", "embedding", "isin", "bucketize", "repeat", "log_sigmoid_forward"),
    *("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "_prelu_kernel", "gelu"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "softplus", "floor_divide"),
    *("__and__", "hardswish", "WRITTEN"),
}
# Parts of the names of those that treat each entry of their first axis apart.
_BATCH_FIRST = (
    *("nll_loss", "margin_loss", "convolution", "pool", "upsample", "pad", "bmm"),
    *("group_norm", "scaled_dot_product", "grid_sampler", "im2col", "pixel_"),
)
_MATRIX_PRODUCTS = ("mm", "addmm", "mv", "addmv")
_AXES = ("dim", "dims", "dim1", "dim2", "dimension")


class Obstacle(Exception):
    """What a loss does that keeps it from being put together from microbatches.

    With `is_doubt`, it may be harmless, but there is no telling. With `needs_count`, a look into
    the layers may remove it.
    """

    def __init__(self, reason: str, is_doubt: bool = False, needs_count: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.is_doubt, self.needs_count = reason, is_doubt, needs_count
        self.location: Location | None = None
        self.remedy: str | None = None  # other than the user's own microbatches

    def at(self, node: Node) -> Self:
        self.location = node.location
        return self.with_traceback(None)


@dataclass(frozen=True)
class Order:
    """Which row each position on a tensor's axis of rows belongs to."""

    selection: int | None = None  # the key of the mask that chose them, if one did
    inner: Expr | None = None  # how many neighbours are of one row; None where any order will do


ANY_ORDER = Order()


def axes_of(node: Node) -> list[int]:
    """Those that grow with the batch. PyTorch's symbols for sizes from the data start with `u`."""
    return [
        axis
        for axis, size in enumerate(node.shape)
        if size.has(ROWS, IRREGULAR) or any(not each.is_positive for each in size.free_symbols)
    ]


def axis_of(node: Node) -> int:
    axes = axes_of(node)
    if len(axes) != 1 or (sympy.cancel(node.shape[axes[0]] / ROWS).has(ROWS) and _is_plain(node)):
        raise Obstacle("sets each row against the others")
    return axes[0]


def _is_plain(node: Node) -> bool:
    return all(each.is_positive for size in node.shape for each in size.free_symbols)


def common(orders: Iterable[Order]) -> Order:
    stated = {each for each in orders if each != ANY_ORDER}
    if len(stated) > 1:
        raise Obstacle("combines values of different rows")
    return stated.pop() if stated else ANY_ORDER


def selected(mask: Node) -> Order:
    while mask.name in (*RESHAPES, "clone"):
        mask = mask.arguments[0]
    return Order(mask.key, sympy.Integer(1))


def order_of_constants(node: Node) -> Order:
    """For a tensor that has rows, though nothing that it is made of has."""
    axis = axis_of(node)
    source = node.inputs[0].shape if node.inputs else ()
    is_uniform = node.is_random or all(size == 1 for size in source)
    fills = any(word in node.name for word in ("zero", "ones", "full", "empty", "expand", "repeat"))
    if fills or node.is_random:
        if is_uniform and (_is_whole(node.shape[axis] / ROWS) or not _is_plain(node)):
            return ANY_ORDER
        from_end = len(node.shape) - axis
        if node.shape[axis] == ROWS and (from_end > len(source) or source[-from_end] == 1):
            return Order(inner=sympy.Integer(1))
    raise Obstacle("treats its rows by their positions")


def counts_from_zero(node: Node) -> bool:
    return node.name == "arange" and (node.named.get("start", 0), node.named.get("step", 1)) == (
        0,
        1,
    )


def _picked(index: Node, order: Order, source: Node, own: Order) -> Order:
    """The order of the rows that positions pick: those that a mask chose, or else all."""
    if order != ANY_ORDER:
        return order
    if sympy.expand(index.shape[axis_of(index)] - source.shape[axis_of(source)]) != 0:
        raise Obstacle("picks rows by their positions")
    return own


def unknown_or_mixing(node: Node) -> Obstacle:
    if isinstance(node.operation, Source) or node.operation.namespace == "aten":
        return Obstacle(f"applies `{node.name}` across its rows")
    return Obstacle(f"calls `{node.operation}`, of which ppc knows nothing", is_doubt=True)


def follow(node: Node, orders: Mapping[Node, Order], positions: Set[Node]) -> Order:
    """The order of a result that has rows. `orders` has those of its operands that have any."""
    axis_of(node)
    if node.name in ("index", "index_put", "masked_select"):
        return _indexed(node, orders, positions)
    first = next(iter(orders))
    if positions:
        if node.name == "index_select" and len(orders) == 2 and _names_axis(node, first):
            index = node.arguments[2]
            return _picked(index, orders[index], first, orders[first])
        raise Obstacle("treats its rows by their positions")
    if node.name in RESHAPES:
        return _reshaped(first, node, orders[first])
    if node.name == "WRITTEN":
        return orders[first] if first is node.arguments[0] else ANY_ORDER
    if node.operation.namespace != "aten":
        raise unknown_or_mixing(node)
    if node.name == "cat" and _names_axis(node, first):
        parts = [(each.shape[axis_of(each)], order) for each, order in orders.items()]
        if len(parts) == len(node.inputs) or len(set(node.inputs)) == len(parts):
            return Order(inner=sympy.Symbol(str(parts), positive=True))
    if not _keeps_rows_apart(node, list(orders)):
        raise unknown_or_mixing(node)
    return common(orders.values())


def _keeps_rows_apart(node: Node, by_row: list[Node]) -> bool:
    if node.name == "repeat":  # Along the rows it would change their order.
        return bool(node.shape[axis_of(node)] == by_row[0].shape[axis_of(by_row[0])])
    if node.name in _ELEMENTWISE or torch.Tag.pointwise in node.operation.tags:
        return True
    if node.name in _MATRIX_PRODUCTS:
        return len(set(by_row) & set(node.arguments[-2:])) <= 1
    if "normalized_shape" in node.named:
        return axis_of(by_row[0]) < len(by_row[0].shape) - len(node.named["normalized_shape"])
    if node.name == "constant_pad_nd":
        start = 2 * (len(node.shape) - 1 - axis_of(node))
        return not any(node.named["pad"][start : start + 2])
    if any(part in node.name for part in _BATCH_FIRST):
        return all(axis_of(each) == 0 for each in (*by_row, node))
    if "batch_norm" in node.name:
        return not node.named.get("training", False)
    if node.name in ("tril", "triu"):
        return axis_of(node) < len(node.shape) - 2
    if node.name == "stack" or (node.is_random and "dim" not in node.named):
        return True
    if node.name != "renorm" and any(name in node.named for name in _AXES):
        return node.inputs[0] not in by_row or not _names_axis(node, node.inputs[0])
    raise Obstacle(f"calls `{node.name}`, which ppc cannot follow row by row", is_doubt=True)


def _names_axis(node: Node, operand: Node) -> bool:
    """Whether the operation works along the operand's rows."""
    if node.name == "slice" and node.shape == operand.shape:
        end = node.named["end"]
        if not isinstance(end, int) or end > MAX_ROWS**2:  # A fixed end may cut a larger batch.
            return False
    given = [node.named[name] for name in _AXES if name in node.named]
    axes: list[Any] = [x for each in given for x in (each if isinstance(each, list) else [each])]
    rank = len(operand.shape)
    return not axes or any(each is None or each % rank == axis_of(operand) for each in axes)


def _reshaped(before: Node, after: Node, order: Order) -> Order:
    old, new = axis_of(before), axis_of(after)
    inner = order.inner
    if inner is None:
        if after.shape[new] != ROWS:
            return Order(order.selection) if _is_whole(after.shape[new] / ROWS) else _regrouped()
        return Order(inner=sympy.Integer(1))
    behind = [math.prod(node.shape[axis + 1 :]) for node, axis in ((before, old), (after, new))]
    moved = sympy.cancel(inner * behind[0] / behind[1])
    outer = sympy.cancel(after.shape[new] / before.shape[old] * inner / moved)
    rows_before = sympy.cancel(before.shape[old] / (inner * ROWS)) if _is_plain(before) else 1
    if inner.is_Symbol and not inner.is_integer:  # joined from several tensors
        rows_before, moved = 1, moved if moved == inner else sympy.S.Half
    if not (_is_whole(moved) and _is_whole(outer * rows_before)):
        _regrouped()
    return Order(order.selection, moved)


def _regrouped() -> NoReturn:
    raise Obstacle("regroups its rows")


def _is_whole(size: Expr) -> bool:
    return bool(sympy.denom(sympy.cancel(size)) == 1)


def _indexed(node: Node, orders: Mapping[Node, Order], positions: Set[Node]) -> Order:
    source, indices = node.arguments[:2]
    if node.name == "masked_select":
        common(orders.values())
        return selected(indices)
    axis, chosen, order = 0, None, orders.get(source)
    for index in indices:
        is_mask = index is not None and index.dtype == torch.bool
        covered = range(axis, axis + (len(index.shape) if is_mask else 1))
        axis = covered.stop
        if order is None or axis_of(source) not in covered or index is None:
            continue
        if is_mask and index in orders:
            common((order, orders[index]))
            chosen = selected(index)
        elif index in positions:
            chosen = _picked(index, orders[index], source, order)
        else:
            raise Obstacle("picks rows by their positions")
    others = [
        each
        for operand, each in orders.items()
        if operand is not source and operand.dtype != torch.bool and operand not in positions
    ]
    if chosen is None and positions:
        raise Obstacle("treats its rows by their positions")
    result = common((chosen or order or ANY_ORDER, *others))
    if node.name == "index_put" and order is None:
        raise unknown_or_mixing(node)
    return order if node.name == "index_put" and order is not None else result
