"""Reads from a plan the types of its data and its loss, since a saved plan comes with no model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import sympy
import torch

from ppc._base import core, records
from ppc._base.errors import bad_input
from ppc._base.expressions import MAX_ROWS, ROWS, Expr, Point, evaluate, symbol
from ppc._base.layers import Layer
from ppc._base.values import DTYPE_NAMES, Layout, TensorType, Values
from ppc._loss.fakes import Setting
from ppc._model.plan import Plan
from ppc._train.runner import Interfaces

Fields: TypeAlias = dict[str, torch.Tensor]

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_BUILT: dict[str, Callable[..., Expr]] = {
    "Add": lambda x, y: x + y,
    "Mul": lambda x, y: x * y,
    "Negate": lambda x: -x,
    "Subtract": lambda x, y: x - y,
    "CeilDiv": lambda x, y: -sympy.Function("FloorDiv")(-x, y),
}


def read_setting(
    plan: Plan,
    layers: Sequence[Layer],
    interfaces: Interfaces,
    device: torch.device,
    autocast: torch.dtype | None,
) -> Setting:
    job = plan._proof.job
    per_row = DeclaredFields(job).ragged_sizes

    def read(given: TensorType) -> TensorType:
        """A ragged axis grows with the batch. So the loss sees it as `b` times a size per row."""
        grown = {each: ROWS * each for each in per_row}
        return replace(given, sizes=tuple(size.xreplace(grown) for size in given.sizes))

    fields = {each.name: read(_type(each)) for each in job.data}

    def values(layout: Layout, root: str) -> Values:
        if not fields.keys() >= set(layout.names(root)):
            raise bad_input(
                f"the plan's data is {', '.join(fields)}, and not {', '.join(layout.names(root))}",
                "compile the plan from what ppc.capture returns",
            )
        return Values(layout, tuple(fields[name] for name in layout.names(root)))

    x = values(interfaces.layouts[0], "x")
    whole = plan.model.layers[-1].whole_inputs if plan.model else ()
    last = Values(
        interfaces.layouts[-1], tuple(map(read, whole or map(_type, plan._layers[-1].inputs)))
    )
    return Setting(
        layers=layers,
        unpack=interfaces.unpack,
        x=x,
        y=values(interfaces.target, "y"),
        last_inputs=last if len(layers) > 1 else x,
        loss_dtype=_DTYPES[plan._layers[-1].outputs[0].dtype],
        dims=_typical_dims(plan),
        micro=plan.micro,
        eval_micro=plan.eval_micro,
        batch=plan.micro * plan.accumulation * plan.data,
        replicas=plan.data,
        device=device,
        autocast=autocast,
    )


class DeclaredFields:
    """Which fields of a batch have rows, and what follows for those that have none.

    A *ragged* field has no rows, and a first axis that varies by microbatch. Nothing says which of
    its entries belong to a row. If that axis may be 0, the field is *optional*.
    """

    def __init__(self, job: records.Job) -> None:
        self._job = job
        self._types = {each.name: _type(each) for each in job.data}
        self._ranges = {each.name: (each.min, each.max) for each in job.symbols}
        self._prover = core.Prover()
        shapes = {name: each.sizes for name, each in self._types.items() if each.sizes}
        self._row_axes = {name: each.index(ROWS) for name, each in shapes.items() if ROWS in each}
        # A model that never writes `b` has its rows first.
        self._row_axes = self._row_axes or dict.fromkeys(shapes, 0)
        varying = {symbol(each.name): each for each in job.symbols if each.by_microbatch}
        self._ragged = {
            name: varying[sizes[0]]
            for name, sizes in shapes.items()
            if name not in self._row_axes and sizes[0] in varying
        }
        self.optional = {name for name, first in self._ragged.items() if first.min == 0}
        # A length that each row has, as in a mask of [s, s], does not grow with the batch.
        in_rows = {s for name in self._row_axes for size in shapes[name] for s in size.free_symbols}
        self.ragged_sizes = {symbol(each.name) for each in self._ragged.values()} - in_rows

    def rows_of(self, fields: Fields) -> int:
        """The executor reports fields that disagree, or that are not of their type."""
        axes = ((fields[name], axis) for name, axis in self._row_axes.items() if name in fields)
        return max((each.size(axis) for each, axis in axes if axis < each.dim()), default=0)

    def deal(self, parts: list[Fields], index: int, count: int) -> Fields:
        """One of `count` even shares of the rows of a batch that was cut into these parts."""
        share = dict(parts[0])
        for name in share.keys() & self._row_axes.keys():
            axis = self._row_axes[name]
            whole = torch.cat([each[name] for each in parts], axis)
            share[name] = whole.tensor_split(count, axis)[index]
        return share

    def check_cut(self, batch: Fields, training: bool) -> None:
        rows, micro = self.rows_of(batch), self._micro(training)
        if self._ragged and rows > micro:
            raise bad_input(
                f"a batch of {rows} rows cannot be cut into microbatches of {micro}, since the "
                f"first axis of `{next(iter(self._ragged))}` is not the rows",
                "pass a list of microbatches, and collate each by itself",
            )

    def check_padding(self, fields: Fields, training: bool) -> None:
        rows, micro = self.rows_of(fields), self._micro(training)
        feed = self._job.train if training else self._job.eval
        if self._ragged and feed and feed.pads and 0 < rows < micro:
            setting = "last_batch" if training else "eval_last_batch"
            raise bad_input(
                f"a microbatch cannot be padded from {rows} to {micro} rows, since the first axis "
                f"of `{next(iter(self._ragged))}` is not the rows",
                f'compile with {setting}="keep" or "drop", or fill the microbatch yourself',
            )

    def empty(self, absent: list[str], given: Fields) -> Fields:
        """Their other sizes are those of the given fields, or else the smallest that there are."""
        if not absent:
            return {}
        point = {self._ragged[name].name: 0 for name in absent}
        for name, tensor in given.items():
            sizes = self._types[name].sizes if name in self._types else ()
            for size, value in zip(sizes, tensor.shape, strict=False):
                if size.is_Symbol:
                    point.setdefault(size.name, value)
                self._check_none_shared(absent, name, size, value)
        needed = {
            s.name for n in absent for size in self._types[n].sizes for s in size.free_symbols
        }
        if not needed <= point.keys():
            point = self._smallest(point) | point
        device = next((each.device for each in given.values()), None)
        return {
            each.name: torch.empty(
                [evaluate(size, point) for size in each.sizes], dtype=each.dtype, device=device
            )
            for each in (self._types[name] for name in absent)
        }

    def _check_none_shared(self, absent: list[str], name: str, size: Expr, value: int) -> None:
        for other in (each for each in absent if value and self._types[each].sizes[0] == size):
            raise bad_input(
                f"`{other}` is absent, which makes `{size}` 0, but `{size}` is {value} in `{name}`",
                "give both fields or neither; or give each its own ppc.Dim",
            )

    def _smallest(self, known: Point) -> dict[str, int]:
        """Known sizes that break an assumption are the executor's to report."""
        ranges = {"b": (1, MAX_ROWS), **self._ranges} | {n: (v, v) for n, v in known.items()}
        box = [(name, low, high) for name, (low, high) in ranges.items()]
        found = self._prover.find(box, self._job.layer_assumptions)
        return found or {name: low for name, low, _ in box}

    def _micro(self, training: bool) -> int:
        return self._job.sizes.micro if training else self._job.sizes.eval_micro


def _type(declared: records.TensorType) -> TensorType:
    sizes = tuple(map(_expression, declared.shape))
    return TensorType(declared.name, _DTYPES[declared.dtype], sizes, declared.requires_grad)


def _expression(size: records.Size) -> Expr:
    """`evaluate` knows an operation by its name alone."""
    if not size.operands:
        return symbol(str(size)) if size.kind == "Symbol" else sympy.Integer(str(size).strip("()"))
    return (_BUILT.get(size.kind) or sympy.Function(size.kind))(*map(_expression, size.operands))


def _typical_dims(plan: Plan) -> Point:
    """Not the smallest, at which code is apt to take a special path."""
    ranges = plan._ranges()
    if not ranges:
        return {}
    symbols = plan._declared["symbols"]
    typical = {each["name"]: int(each["typical"]) for each in symbols if "typical" in each}
    prover, box = core.Prover(), [("b", 1, MAX_ROWS), *ranges]
    # The prover gives the smallest values that are left.
    large = [
        f"{name} >= {min(most, max(2, typical[name]))}"
        if name in typical
        else f"2 * {name} > {most}"
        for name, _, most in ranges
    ]
    assumptions = plan._proof.job.layer_assumptions
    full = [*assumptions, f"b == {plan.micro}"]
    point = (
        prover.find(box, full + large) or prover.find(box, full) or prover.find(box, assumptions)
    )
    return {name: (point or {})[name] for name, _, _ in ranges}
