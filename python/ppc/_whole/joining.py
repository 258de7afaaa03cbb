"""Lets neighbouring layers of a stage share one run of the model's `forward`.

One of them does the work of all, and the others return what they are given. The plan stays true as
long as those others keep the type of their input.
"""

from collections.abc import Iterator
from typing import Any

from torch.nn.modules.dropout import _DropoutNd

from ppc._base.errors import Error
from ppc._base.modes import in_mode
from ppc._model.plan import Plan
from ppc._split.checking import fault_of, likeness, share_only_tensors
from ppc._split.split import Split
from ppc._split.study import Findings


def join_layers(split: Split, plan: Plan) -> None:
    """A proof of memory, and measured costs, hold for the layers as they were captured.

    So do a layer's collectives, and the times at which its weights are whole.
    """
    assert plan.model
    if plan.zero or any(each.calls for each in plan.model.layers):
        return
    if all(each.sampled for each in plan.model.layers):
        for mode, findings in split.findings.items():
            with in_mode([split.study.layer], mode):
                _join(split, findings, plan)


def _join(split: Split, findings: Findings, plan: Plan) -> None:
    study, router, changing = split.study, findings.router, _changing_types(plan)
    groups = [each for each in _groups(split, findings, plan, changing) if len(each) > 1]
    if not groups:
        return
    are_apart = share_only_tensors(findings)
    agrees: dict[Any, bool] = {}
    remembered: dict[Any, Any] = {}
    with study.tracer() as (tracer, _), tracer.tracing():
        for group in reversed(groups):
            routes = [findings.routes[index] for index in group]
            try:
                joined = router.joined([router.spans[index] for index in group], routes)
            except Error:  # They can still run one by one.
                joined = None
            if joined is None:
                continue
            span, route = joined
            look = likeness(router, span, route) if are_apart else route
            if look not in agrees:
                agrees[look] = not fault_of(study, findings, span, route, tracer, remembered)
            if agrees[look]:
                worker = next((index for index in group if index in changing), group[0])
                split.shared.joined |= {**dict.fromkeys(routes), findings.routes[worker]: route}


def _changing_types(plan: Plan) -> set[int]:
    """The first and the last layer count, since they meet the batch and the loss."""
    assert plan.model
    layers = plan.model.layers
    kept = {
        index
        for index in range(1, len(layers) - 1)
        if layers[index].layout == layers[index + 1].layout
        if layers[index].outputs == layers[index - 1].outputs
    }
    return set(range(len(layers))) - kept


def _groups(
    split: Split, findings: Findings, plan: Plan, changing: set[int]
) -> Iterator[list[int]]:
    for stage in plan.stages:
        group: list[int] = []
        for index in stage.layers:
            is_alone = _runs_alone(findings, plan, index) or _may_draw(split, findings, index)
            if is_alone or (index in changing and not changing.isdisjoint(group)):
                yield group
                group = []
            if not is_alone:
                group.append(index)
        yield group


def _runs_alone(findings: Findings, plan: Plan, index: int) -> bool:
    """The last layer is not given the padding, which the blocks may need."""
    job = plan._proof.job
    pads = any(feed and feed.pads for feed in (job.train, job.eval))
    return (
        (pads and index == len(plan._layers) - 1)
        or plan._layers[index].recompute
        or plan._writes_input(index)
        or findings.routes[index].is_eager
    )


def _may_draw(split: Split, findings: Findings, index: int) -> bool:
    """The executor seeds each layer, so that its draws do not depend on the partition."""
    router, piece = findings.router, split.pieces[index]
    span = router.spans[index]
    drops = any(isinstance(each, _DropoutNd) and each.p for each in piece.modules())
    return (drops and piece.whole.training) or any(
        span.low <= time < span.high for time in router.tracer.draws
    )
