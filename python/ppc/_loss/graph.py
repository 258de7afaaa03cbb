"""The operations of a loss as a graph, which holds for any number of rows and can be run again.

A loss may turn its row count into a plain number, as `len(y)` does. So it is recorded twice, the
second time on twice the rows, and whatever doubles is taken to be a multiple of the rows.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import sympy
import torch
from torch.utils._pytree import tree_flatten, tree_leaves

from ppc._base.errors import Location
from ppc._base.expressions import ROWS, Expr, Point, symbol

# A number that changes with the rows, but not in proportion to them.
IRREGULAR = sympy.Symbol("irregular")
_VALUE_TYPES = ("Tensor", "number", "float", "Optional[number]", "Optional[float]")

_Values = tuple[tuple[Any, float], ...]  # by symbol, or by its name


class Source(Enum):
    """The operation of a node that is none of PyTorch's, with its arguments."""

    DATA = auto()  # the field's name
    OUTPUT = auto()  # its index among the last layer's tensors, and whether it has a gradient
    OUTSIDE = auto()  # a function that gives the tensor; None if its value is not to be used
    WRITTEN = auto()  # the tensor as it was, and the later write to its memory
    SIZE = auto()  # an expression that adds up over microbatches, such as b * s
    NUMBER = auto()  # an expression, its symbols, and their nodes


@dataclass(eq=False)
class Node:
    operation: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)
    index: int | None = None  # among the operation's results, if it has several
    shape: tuple[Expr, ...] = ()
    dtype: torch.dtype = torch.float64
    position: float = 0  # in the order of the run
    location: Location | None = None
    in_layers: bool = False
    with_gradients: bool = True
    part_of: str = ""  # the call of PyTorch's API that ran it
    is_mean: bool = False  # It divides a sum by the count of its own terms.
    is_returned: bool = False  # by a call of PyTorch's API, which can be made to return another
    sized_by: dict[Expr, "Node"] = field(default_factory=dict)  # for sizes that the data decides

    @property
    def reads_only_a_type(self) -> bool:
        """Of its first argument."""
        return self.name.startswith("new_") or self.name.endswith("_like")

    @functools.cached_property
    def inputs(self) -> list["Node"]:
        """Those whose values it reads."""
        leaves = tree_leaves((self.arguments[self.reads_only_a_type :], self.keywords))
        return [each for each in leaves if isinstance(each, Node)]

    @functools.cached_property
    def key(self) -> int:
        """Equal for nodes that have the same value, in any run."""
        if self.operation is Source.OUTSIDE:
            return hash((self.operation, self.keywords["identity"]))
        leaves = tree_leaves((self.arguments, self.keywords))
        parts = tuple(each.key if isinstance(each, Node) else repr(each) for each in leaves)
        drawn = self.position if self.is_random else None
        return hash((self.operation, self.index, parts, drawn, self.is_returned and not self.shape))

    @property
    def name(self) -> str:
        """Of the operation, less the marks of one that works in place or checks no index."""
        if isinstance(self.operation, Source):
            return self.operation.name
        name: str = self.operation.overloadpacket.__name__.removeprefix("_unsafe_")
        return name.removesuffix("_") if not name.endswith("__") else name

    @property
    def free_sizes(self) -> set[Expr]:
        """The symbols of sizes in a number."""
        if self.operation not in (Source.SIZE, Source.NUMBER):
            return set()
        bound = self.arguments[1] if self.operation is Source.NUMBER else ()
        return set(self.arguments[0].free_symbols) - set(bound)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(self.operation, "tags", ())

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        """All the operation's arguments, by the names in its schema."""
        declared = self.operation._schema.arguments
        defaults = {each.name: each.default_value for each in declared}
        return defaults | dict(zip(defaults, self.arguments, strict=False)) | self.keywords


class UnlikeRunsError(Exception):
    """The two recordings differ by more than their sizes."""


def generalize(nodes: list[Node], doubled: list[Node], rows: int, dims: Point) -> None:
    """Rewrites the numbers of `nodes`, which ran on `rows` rows, in terms of `b`."""
    if [each.operation for each in nodes] != [each.operation for each in doubled]:
        raise UnlikeRunsError
    lift = functools.partial(lift_number, rows=rows, dims=dims)
    for node, other in zip(nodes, doubled, strict=True):
        if len(node.shape) != len(other.shape):
            raise UnlikeRunsError
        node.shape = tuple(map(sympy.sympify, map(lift, node.shape, other.shape)))
        if node.operation is not Source.OUTSIDE:
            leaves, structure = tree_flatten((node.arguments, node.keywords))
            others, other_structure = tree_flatten((other.arguments, other.keywords))
            if structure != other_structure:
                raise UnlikeRunsError
            node.arguments, node.keywords = structure.unflatten(map(lift, leaves, others))


def lift_number(first: Any, second: Any, rows: int, dims: Point) -> Any:
    if isinstance(first, torch.Tensor) and not torch.equal(first, second):
        raise UnlikeRunsError
    if not isinstance(first, int | float | sympy.Basic) or repr(first) == repr(second):
        return first
    one, other = sympy.sympify(first), sympy.sympify(second)
    values = {each: dims.get(each.name, 7) for each in one.free_symbols | other.free_symbols}
    try:
        ratio = float(other.xreplace(values) / one.xreplace(values))
    except (TypeError, ZeroDivisionError):
        return IRREGULAR
    for power in (1, -1, 2, -2):
        if math.isclose(ratio, 2.0**power, rel_tol=1e-6):
            return sympy.factor(one * (ROWS / rows) ** power)
    return IRREGULAR


def bind_numbers(node: Node, read: Mapping[Expr, Node]) -> None:
    """Makes a node of each number that changes with the batch, and is not just a size or index."""
    if isinstance(node.operation, Source):
        return
    declared = node.operation._schema.arguments
    values = {each.name for each in declared if str(each.type) in _VALUE_TYPES}

    def bind(name: str, value: Any) -> Any:
        if name in values and isinstance(value, sympy.Basic) and node.name != "arange":
            return number_node(value, read, node.position - 0.5)
        return value

    node.arguments = tuple(map(bind, (each.name for each in declared), node.arguments))
    node.keywords = {name: bind(name, each) for name, each in node.keywords.items()}
    sizes = tree_leaves((node.arguments, node.shape if node.reads_only_a_type else ()))
    symbols = (x for each in sizes if isinstance(each, sympy.Basic) for x in each.free_symbols)
    node.sized_by = {each: read[each] for each in symbols if each in read}


def number_node(expr: Expr, read: Mapping[Expr, Node], position: float) -> Node:
    """`read` has the tensors whose values became symbols, as by `.item()`."""
    bound = {each: read[each] for each in sorted(expr.free_symbols & read.keys(), key=str)}
    if expr.has(ROWS):
        rest, size = expr.as_independent(*(expr.free_symbols - bound.keys()), as_Add=False)
        if size.has(*bound) or expr.is_Relational:
            rest, size, stand_in = expr, ROWS, ROWS
        else:
            power, stand_in = size.as_coeff_exponent(ROWS)[1], sympy.Symbol("size")
            if abs(power) == 1:
                rest, size = rest * stand_in**power, size**power
            else:  # A square does not add up over microbatches.
                rest, size, stand_in = expr, ROWS, ROWS
        expr, bound[stand_in] = rest, size_node(size)
    return Node(Source.NUMBER, (expr, tuple(bound), tuple(bound.values())), position=position)


def size_node(size: Expr) -> Node:
    return Node(Source.SIZE, (size,), position=-1)


class Program:
    """Computes some nodes from a microbatch's data, or from given values of others."""

    def __init__(self, wanted: Iterable[Node], given: Iterable[Node] = ()) -> None:
        self._wanted = list(wanted)
        self._given = {each.key: index for index, each in enumerate(given)}
        found: dict[Node, None] = {}
        open_nodes = list(self._wanted)
        while open_nodes:
            if (node := open_nodes.pop()) not in found:
                found[node] = None
                open_nodes += (
                    () if node.key in self._given else (*node.inputs, *node.sized_by.values())
                )
        self.nodes = sorted(found, key=lambda each: each.position)
        self._writes = any(
            each.operation._schema.is_mutable
            for each in self.nodes
            if not isinstance(each.operation, Source)
        )

    def run(
        self,
        fields: Mapping[str, torch.Tensor],
        point: Point,
        device: torch.device,
        given: Iterable[torch.Tensor] = (),
    ) -> list[Any]:
        values: dict[Node, Any] = {}
        known, sizes = list(given), tuple(point.items())
        for node in self.nodes:
            if node.key in self._given:
                values[node] = known[self._given[node.key]].clone()
            elif node.operation is Source.DATA:
                values[node] = fields[node.arguments[0]].detach().to(device, copy=self._writes)
            elif node.operation is Source.OUTSIDE:
                values[node] = node.arguments[0]().detach().to(device, copy=self._writes)
            else:
                selected = ((name, int(values[each])) for name, each in node.sized_by.items())
                values[node] = _compute(node, values, (*sizes, *selected), device)
        return [values[each] for each in self._wanted]


def _resolve(value: Any, values: Mapping[Node, Any], sizes: _Values, device: torch.device) -> Any:
    """No closure, whose cycle would keep the tensors until the garbage collector runs."""
    if isinstance(value, Node):
        return values[value]
    if isinstance(value, list | tuple):
        return [_resolve(each, values, sizes, device) for each in value]
    if isinstance(value, sympy.Basic):
        return _value_at(value, sizes)
    return device if isinstance(value, torch.device) else value


def _compute(node: Node, values: Mapping[Node, Any], sizes: _Values, device: torch.device) -> Any:
    resolve = functools.partial(_resolve, values=values, sizes=sizes, device=device)
    operation, arguments = node.operation, node.arguments
    if operation in (Source.WRITTEN, Source.SIZE):
        return resolve(arguments[0])
    if operation is Source.NUMBER:
        expr, symbols, nodes = arguments
        return _value_at(expr, (*sizes, *zip(symbols, map(float, resolve(nodes)), strict=True)))
    if operation is torch.ops.aten.view.default:  # The data need not lie as the example did.
        operation = torch.ops.aten.reshape.default
    if node.reads_only_a_type:
        shape = resolve(node.shape)
        arguments = (torch.empty(shape, dtype=arguments[0].dtype, device=device), *arguments[1:])
    keywords = {name: resolve(each) for name, each in node.keywords.items()}
    result = operation(*resolve(arguments), **keywords)
    return result if node.index is None else result[node.index]


@functools.lru_cache(maxsize=4096)
def _value_at(expr: Expr, values: _Values) -> Any:
    numbers = {
        symbol(name) if isinstance(name, str) else name: sympy.Rational(value)
        for name, value in values
    }
    result = expr.xreplace(numbers)
    if result in (sympy.true, sympy.false):
        return bool(result)
    if result.is_Integer:
        return int(result)
    return float(result) if result.is_extended_real else math.nan
