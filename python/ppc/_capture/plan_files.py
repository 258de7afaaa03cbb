"""Reads a plan from a file, which does not say what its layers compute."""

import os
import re
from typing import Any

import torch

from ppc._base import core, modes
from ppc._base.errors import bad_input
from ppc._base.layers import Layer
from ppc._base.spreading import Styles
from ppc._base.values import DTYPE_NAMES, layout_from_names
from ppc._capture.capture import capture
from ppc._model import matching
from ppc._model.data import Dim
from ppc._model.model import Model
from ppc._model.plan import Plan


def load_plan(path: str | os.PathLike[str], model: Model | None = None) -> Plan:
    """Reads a plan and proves it again. Raises `Error` if `model` is not the plan's.

    A file does not say how a layer's tensors are wrapped. Pass the captured `model` if layers
    exchange more than plain tuples and dicts of tensors.
    """
    if model is not None and not isinstance(model, Model):
        raise bad_input(
            f"a {type(model).__name__} is not a captured model", "pass what ppc.capture returns"
        )
    proof = core.load_plan(path)
    if model is None:
        return _PlanWithoutModel(proof, None)
    plan = Plan(proof, model)
    assert plan.model
    matching.check_model(plan._declared, plan.model, os.fspath(path), plan._can_meet)
    return plan


class _PlanWithoutModel(Plan):
    def _check_costs(self, layers: list[Layer], device: torch.device, styles: Styles) -> None:
        """Where a peak is proved, it captures the layers again to compare their bytes."""
        proves_peak = any(line.startswith("the peak") for line in self.proved)
        if not proves_peak or "capture" not in self._declared:
            return
        example, dynamic = _example(self._declared)
        kept, loss_fn = self._in_eval_mode(layers, range(len(layers))), layers[-1].loss_fn
        assert loss_fn
        with modes.with_modes(layers, lambda module: module not in kept):
            model = capture(
                [each.module for each in layers],
                loss_fn,
                example,
                dynamic=dynamic,
                autocast=self.autocast,
                device=device,
                max_rows=max(self.micro, self.eval_micro),
                **vars(styles),
            )._spread_over(self._axes)
        matching.check_costs(self._declared, model, layers)


def _example(declared: matching.Part) -> tuple[tuple[Any, Any], dict[str, dict[int, Dim]]]:
    """With no values, and with the dimensions that vary in it."""
    assumptions = "\n".join(declared.get("assume", ()))
    steps = dict(re.findall(r"^\((\w+) % (\d+)\) == 0$", assumptions, re.M))
    dims = {
        each["name"]: Dim(
            each["name"], int(each.get("min", 0)), int(each["max"]), int(steps.get(each["name"], 1))
        )
        for each in declared.get("symbols", ())
    }
    sizes = {"b": 2, **{name: dim.largest for name, dim in dims.items()}}
    dtypes = {name.upper(): dtype for dtype, name in DTYPE_NAMES.items()}
    fields: dict[str, dict[str, torch.Tensor]] = {"x": {}, "y": {}}
    dynamic = {}
    for each in declared["data"]:
        name, shape = each["name"], each.get("shape", ())
        fields[name.partition(".")[0]][name] = torch.empty(
            [int(sizes.get(size, size)) for size in shape],
            dtype=dtypes[each["dtype"]],
            device="meta",
        )
        dynamic[name] = {axis: dims[size] for axis, size in enumerate(shape) if size in dims}
    x, y = (layout_from_names(list(each)).build(each.values()) for each in fields.values())
    return (x, y), dynamic
