"""Reads from a plan the types on which its loss runs, since a saved plan comes with no model."""

from collections.abc import Callable, Sequence

import sympy
import torch

from ppc import _native
from ppc._base.errors import bad_input
from ppc._base.expressions import MAX_ROWS, Expr, Point, symbol
from ppc._base.layers import Layer
from ppc._base.values import DTYPE_NAMES, Layout, TensorType, Values
from ppc._loss.fakes import Setting
from ppc._model.plan import Plan
from ppc._train.runner import Interfaces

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
    fields = {each.name: _type(each) for each in job.data}

    def values(layout: Layout, root: str) -> Values:
        if not fields.keys() >= set(layout.names(root)):
            raise bad_input(
                f"the plan's data is {', '.join(fields)}, and not {', '.join(layout.names(root))}",
                "compile the plan from what ppc.capture returns",
            )
        return Values(layout, tuple(fields[name] for name in layout.names(root)))

    x = values(interfaces.layouts[0], "x")
    last = Values(interfaces.layouts[-1], tuple(map(_type, plan._layers[-1].inputs)))
    return Setting(
        layers=layers,
        unpack=interfaces.unpack,
        x=x,
        y=values(interfaces.target, "y"),
        last_inputs=last if len(layers) > 1 else x,
        loss_dtype=_DTYPES[plan._layers[-1].outputs[0].dtype],
        dims=_typical_dims(plan._ranges(), job.layer_assumptions(), plan.micro),
        micro=plan.micro,
        eval_micro=plan.eval_micro,
        batch=plan.micro * plan.accumulation * plan.data,
        replicas=plan.data,
        device=device,
        autocast=autocast,
    )


def _type(declared: _native.TensorType) -> TensorType:
    sizes = tuple(map(_expression, declared.shape))
    return TensorType(declared.name, _DTYPES[declared.dtype], sizes, declared.requires_grad)


def _expression(size: _native.Expr) -> Expr:
    """`evaluate` knows an operation by its name alone."""
    if not size.operands:
        return symbol(str(size)) if size.kind == "Symbol" else sympy.Integer(str(size).strip("()"))
    return (_BUILT.get(size.kind) or sympy.Function(size.kind))(*map(_expression, size.operands))


def _typical_dims(ranges: list[tuple[str, int, int]], assumptions: list[str], micro: int) -> Point:
    """Not the smallest, at which code is apt to take a special path."""
    if not ranges:
        return {}
    prover, box = _native.Prover(), [("b", 1, MAX_ROWS), *ranges]
    large = [f"2 * {name} > {most}" for name, _, most in ranges]
    full = [*assumptions, f"b == {micro}"]
    point = (
        prover.find(box, full + large) or prover.find(box, full) or prover.find(box, assumptions)
    )
    return {name: (point or {})[name] for name, _, _ in ranges}
