"""Checks that the layers return in eval mode what they return in training: a plan has one type."""

from dataclasses import replace
from functools import partial

import sympy

from ppc._base.errors import Diagnostic, Error, fault
from ppc._base.expressions import Domain
from ppc._base.modes import with_modes
from ppc._base.progress import progress
from ppc._base.values import Values
from ppc._capture import side_channels
from ppc._capture.side_channels import Survey
from ppc._capture.twins import Twins
from ppc._fakes.fake_run import Call, same_structure
from ppc._fakes.signature import Signature, first_point, read_signature
from ppc._model.data import Data


def find_fault(
    surveys: list[Survey], signatures: list[Signature], data: Data, domain: Domain, max_rows: int
) -> Diagnostic | None:
    """Why the layers cannot be evaluated. It is not raised, since the job may never evaluate."""
    layers = [each.call.layer for each in surveys]
    if not any(module.training for layer in layers for module in layer.modules()):
        return None

    def trace(index: int, signature: Signature | None = None) -> tuple[Signature, Survey]:
        call = surveys[index].call
        point = first_point(domain, data.typical_point()) or surveys[index].points[0]
        survey = side_channels.survey(call, point)
        signature = signature or _read(call, signatures[index], data, domain, max_rows)
        return signature, side_channels.complete(survey, signature)

    known: Twins[tuple[Signature, Survey]] = Twins()
    evaluated = []
    try:
        with with_modes(layers, lambda module: False):
            with progress("capturing layers in eval mode", len(layers)) as report:
                for index, call in enumerate(each.call for each in surveys):
                    report(index, call.layer.title)
                    setting = call.inputs, call.unpack, signatures[index].outputs
                    found = known.find(call.layer, setting)
                    if found is None:
                        found = known.trace(call.layer, setting, partial(trace, index))
                    elif found[1].side_effects:
                        found = trace(index, found[0])
                    evaluated.append(replace(found[1], call=call))
            side_channels.check(evaluated, surveys)
    except Error as error:
        cause = error.diagnostics[0]
        return replace(cause, message=f"the layers cannot run in eval mode: {cause.message}")
    return None


def _read(call: Call, trained: Signature, data: Data, domain: Domain, max_rows: int) -> Signature:
    forward = replace(call, backward=False)
    evaluated = read_signature(forward, domain, data.typical_point(), max_rows)
    if problem := _compare(trained, evaluated, domain):
        raise fault(
            "shape-mismatch",
            f"{call.layer.title} differs from training: {problem}",
            "make it take and return the same types in both modes; or for evaluation, capture the "
            "layers again after eval(), and give that plan a Pipeline of its own",
            call.layer.location,
        )
    return evaluated


def _compare(trained: Signature, evaluated: Signature, domain: Domain) -> str | None:
    if evaluated.refusals:
        return evaluated.refusals[0].reason
    if _agree(trained.outputs.without_gradients(), evaluated.outputs.without_gradients(), domain):
        return None
    return f"it returns {evaluated.outputs}, and in training {trained.outputs}"


def _agree(first: Values, second: Values, domain: Domain) -> bool:
    return same_structure(first, second) and all(
        x == y or domain.implies(sympy.Eq(x, y))
        for one, other in zip(first.types, second.types, strict=True)
        for x, y in zip(one.sizes, other.sizes, strict=True)
    )
