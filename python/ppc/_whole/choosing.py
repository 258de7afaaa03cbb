"""Chooses the layout of a whole model, whose loss and open lengths are known here."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ppc._base.errors import Error
from ppc._base.layers import Layer
from ppc._base.progress import tell
from ppc._base.spreading import Styles
from ppc._choice.choosing import choose, device_limit, is_open
from ppc._choice.layouts import Request
from ppc._cluster import dry_run
from ppc._loss.own_losses import read_any_recipe
from ppc._model.model import Model
from ppc._model.plan import Choice, Plan, prove
from ppc._model.settings import axes_of
from ppc._spread.spread import Spread
from ppc._train.declared import read_setting
from ppc._train.runner import read_interfaces
from ppc._whole.agreeing import from_first_rank


@dataclass(frozen=True)
class Captures:
    """Sampled types hold for any length, but only a capture up to some length gives the bytes."""

    typed: Model
    sized: Model

    @classmethod
    def to_estimate(cls, typed: Model, capture_sized: Callable[[], Model]) -> "Captures":
        try:
            sized = capture_sized()
        except Error as error:
            first, *others = error.diagnostics
            note = (
                'to fit a GPU, "auto" needs the memory of the layers at any number of rows; with '
                "numbers in its place, ppc does not"
            )
            raise Error([replace(first, notes=(*first.notes, note)), *others]) from error.__cause__
        return cls(typed if typed.dims else sized, sized)

    def model(self, settings: dict[str, Any]) -> Model:
        """As one rank of that job has it."""
        if self.typed is self.sized:
            return self.typed
        typed, sized = (each._spread_over(axes_of(settings)) for each in (self.typed, self.sized))
        pairs = zip(typed.layers, sized.layers, strict=True)
        layers = tuple(replace(own, costs=x.costs, counted=x.counted) for own, x in pairs)
        return replace(typed, layers=layers, _respreading=None)


def agreed_plan(
    request: Request,
    read: Callable[[bool], Model],
    proves_memory: bool,
    reads_once: bool,
    layers: list[Layer],
    device: torch.device,
    seconds: float,
) -> Plan:
    """Rank 0 chooses for all, and each rank proves the plan."""
    typed = None if reads_once else read(proves_memory)
    limit = device_limit(request.fixed, bool(typed and is_open(typed)))
    request = replace(request, fixed=request.fixed | limit)

    @functools.cache
    def captures() -> Captures:
        model = typed or read(True)
        if limit and any(each.sampled for each in model.layers):
            return Captures.to_estimate(model, lambda: read(True))
        return Captures(model, model)

    def decide() -> tuple[Model | None, dict[str, Any], Choice | None]:
        plan, settings = _choose(captures(), request, layers, device)
        return plan.model if dry_run.is_running() else None, settings, plan.choice

    if not dry_run.is_running():
        captures()  # while rank 0 does
    model, settings, choice = from_first_rank(decide, device, seconds)
    plan = prove(model or captures().model(settings), settings)
    plan.choice = choice
    tell(str(choice))
    return plan


def _choose(
    captures: Captures, request: Request, layers: list[Layer], device: torch.device
) -> tuple[Plan, dict[str, Any]]:
    def make(settings: dict[str, Any]) -> Plan:
        return prove(captures.model(settings), settings)

    request = request.for_model(captures.sized)
    plan, settings = choose(captures.sized, request, make)
    cuts = request.chooses_micro and not request.mixes_rows and plan.accumulation * plan.data > 1
    if not cuts and not (request.chooses_replicas and plan.data > 1):
        return plan, settings
    # Reading the loss takes a plan.
    with Spread([], None, Styles(), device).running():
        setting = read_setting(plan, layers, read_interfaces(plan, layers), device, plan.autocast)
        recipe = read_any_recipe(setting)
    if recipe.obstacle:
        stricter = replace(request, mixes_rows=f"the loss {recipe.obstacle.reason}")
    elif recipe.given_divisor:
        stricter = replace(
            request, needs_one_replica=f"the loss divides by `{recipe.given_divisor}`"
        )
    else:
        return plan, settings
    return choose(captures.sized, stricter, make) if stricter.restriction else (plan, settings)
