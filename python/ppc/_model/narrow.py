"""Declares a layer's limits in the types at its boundary, where the verifier will meet them.

Whether a limit is a fault depends on the batch sizes and the dataset, which capture does not know.
"""

from collections.abc import Iterator
from dataclasses import replace

import sympy

from ppc._base.expressions import ROWS, Domain, Expr, Select, evaluate, symbol
from ppc._base.values import TensorType

Types = tuple[TensorType, ...]


def narrow(types: Types, accepts: Expr, domain: Domain) -> tuple[Types, Types] | None:
    """Two ends that equal `types` where `accepts` holds, and are proved to differ elsewhere.

    The second is the end with the limit. There are none if the types have no size to differ in.
    """
    for general, limited in _candidates(types, accepts, domain):
        agree = [
            sympy.Eq(x, y)
            for first, second in zip(general, limited, strict=True)
            for x, y in zip(first.sizes, second.sizes, strict=True)
        ]
        if domain.implies(accepts, *agree):
            return general, limited
    return None


def _candidates(types: Types, accepts: Expr, domain: Domain) -> Iterator[tuple[Types, Types]]:
    values = {name: domain.only_value(name, accepts) for name, _, _ in domain.ranges}
    fixed = {symbol(name): sympy.Integer(n) for name, n in values.items() if n is not None}
    yield types, tuple(replace(t, sizes=tuple(s.xreplace(fixed) for s in t.sizes)) for t in types)

    axes = [(m, axis, size) for m, t in enumerate(types) for axis, size in enumerate(t.sizes)]
    for member, axis, size in axes:
        if size == values["b"]:  # The layer returns its fixed row count as a plain number.
            yield _with_size(types, member, axis, ROWS), types

    example = domain.find(accepts) or {}
    # Nearly every condition mentions the rows, since a single row takes a path of its own.
    involved = accepts.free_symbols - {ROWS} or accepts.free_symbols
    axes.sort(key=lambda each: not each[2].free_symbols & involved)
    for member, axis, size in axes[:1]:
        for other in (sympy.Integer(evaluate(size, example)), size + 1):
            yield types, _with_size(types, member, axis, Select(accepts, size, other))


def _with_size(types: Types, member: int, axis: int, size: Expr) -> Types:
    sizes = types[member].sizes
    changed = replace(types[member], sizes=(*sizes[:axis], size, *sizes[axis + 1 :]))
    return (*types[:member], changed, *types[member + 1 :])
