"""Checks that each layer, run by itself, computes what the unsplit model did."""

from typing import Any, NoReturn

import torch

from ppc._base.errors import Error, bad_input
from ppc._base.progress import progress
from ppc._fakes.stand_ins import Store
from ppc._split.interception import location_of
from ppc._split.placeholders import Kinds
from ppc._split.routes import Route, Router, Span
from ppc._split.running import Run
from ppc._split.structures import leaves
from ppc._split.study import Findings, Study, cause_of, is_large, place_of
from ppc._split.tracing import Tracer, Value


class _Untouchable:
    def __bool__(self) -> NoReturn:
        raise TypeError("this value was left by another run")

    def __eq__(self, other: object) -> bool:
        return bool(self)

    def __hash__(self) -> int:
        return bool(self)


def plan_routes(study: Study, findings: Findings) -> None:
    """Fills in the routes, once each layer has computed just what the unsplit model does."""
    router = findings.router
    findings.routes = router.routes()
    are_apart = share_only_tensors(findings)
    seen = set()
    with (
        study.tracer() as (tracer, stand_ins),
        tracer.tracing(),
        progress("checking the split", len(router.spans)) as report,
    ):
        remembered: dict[Any, Any] = {}
        # From the last, so that none finds what an earlier one leaves, or cleans up after it.
        for done, (index, span) in enumerate(reversed(list(enumerate(router.spans)))):
            report(done, "")
            if are_apart and (look := likeness(router, span, findings.routes[index])) in seen:
                continue
            seen.add(look if are_apart else None)
            if fault_of(study, findings, span, findings.routes[index], tracer, remembered):
                span.opens_hooked = True
                findings.routes = router.routes()
                route = findings.routes[index]
                if fault := fault_of(study, findings, span, route, tracer, remembered):
                    raise fault
    _refuse_leftovers(study, study.beyond_caches(stand_ins.stores), findings.stores)


def share_only_tensors(findings: Findings) -> bool:
    """Such layers behave alike if they look alike."""
    router = findings.router
    return not findings.stores and not any(
        call.shares_objects for span in router.spans for call in router.own_calls(span)
    )


def _refuse_leftovers(study: Study, stores: list[Store], of_whole: list[Store]) -> None:
    lasting = {id(each.container.holder) for each in of_whole}
    for store in (each for each in stores if id(each.container.holder) not in lasting):
        name = next((key for key in store.written if isinstance(key, str)), store.container.name)
        raise bad_input(
            f"the model cannot be split, since its forward changes `{name}` and puts that back "
            "after later blocks, where a stage does not go on",
            "reset it at the start of forward, or in a `finally:`",
            study.layer.location,
        )


def may_read_stores(study: Study, findings: Findings) -> bool:
    """False if no layer looks at what an earlier run has left, unless it wrote that itself."""
    if not all(isinstance(each.container.holder, dict) for each in findings.stores):
        return True
    for value in (_Untouchable(), None) if findings.stores else ():
        planted = [Store(x.container, dict.fromkeys(x.written, value)) for x in findings.stores]
        with study.tracer(planted) as (tracer, _), tracer.tracing():
            for span, route in zip(findings.router.spans, findings.routes, strict=True):
                for each in planted:
                    each.container.update(each.written)
                if fault_of(study, findings, span, route, tracer, {}):
                    return True
    return False


def fault_of(
    study: Study,
    findings: Findings,
    span: Span,
    route: Route,
    tracer: Tracer,
    remembered: dict[Any, Any],
) -> Error | None:
    with torch._C.DisableTorchFunction():
        fields, target = study.batch(tracer)
        inputs = [_as_sent(study, each, span, tracer) for each in span.inputs]
    kinds = Kinds(study.device, remembered)
    kinds.received.update(id(each) for path, each in leaves(fields) if is_large(each))
    cause: BaseException | None = None
    try:
        run = Run(route, inputs, kinds)
        result = run.perform(lambda: study.run_whole(fields, target))
    except Exception as error:
        cause = error
    else:
        with torch._C.DisableTorchFunction():
            if _agrees(result, span, findings, tracer):
                return None
    names, index = findings.router.cuts.names, findings.router.layer_at(span.low)
    how = "gives other results" if cause is None else f"fails ({cause_of(cause)})"
    cut = span.start or span.end
    fault = bad_input(
        f"the model cannot be split, since {[*map('`{}`'.format, names), 'the loss'][index]} "
        f"{how} when the layers before it do not run with it",
        "it depends on a Python value that they leave behind, or on a tensor that they change "
        "in place. Pass that from block to block as a new tensor; or name larger blocks with "
        "blocks=",
        *(place_of(cause) or ([location_of(cut.event.key)] if cut else [])),
    )
    fault.__cause__ = cause
    return fault


def _as_sent(study: Study, value: Value | None, span: Span, tracer: Tracer) -> torch.Tensor:
    if value is None:
        return torch.zeros((), device=study.device)
    version = value.at(int(span.low))
    tensor = value.tensor.detach().clone().requires_grad_(version.requires_grad).clone()
    tracer.add_value(tensor, version.label)
    return tensor


def _agrees(result: Any, span: Span, findings: Findings, tracer: Tracer) -> bool:
    if span.end is None:
        tensors = (each for _, each in leaves(result) if isinstance(each, torch.Tensor))
        return list(map(tracer.label, tensors)) == findings.results
    expected = (each.at(span.end.time) if each else None for each in span.outputs)
    return all(
        version is None or (tracer.label(each), each.requires_grad) == version[1:3]
        for each, version in zip(result, expected, strict=True)
    )


def likeness(router: Router, span: Span, route: Route) -> int:
    """Equal for layers that run the same operations on the same types."""
    types = [
        [
            each and (each.tensor.shape, each.tensor.dtype, each.tensor.requires_grad)
            for each in side
        ]
        for side in (span.inputs, span.outputs)
    ]
    passed = [span.inputs.index(each) if each in span.inputs else -1 for each in span.outputs]
    forms = [(each.form, [x.requires_grad for x in each.uses]) for each in router.operations(span)]
    fields = sorted(map(str, route.given_fields)), sorted(map(str, route.sent_fields))
    return hash(repr((types, passed, forms, fields, span.start is None, span.end is None)))
