"""Checks that the layers return in eval mode what they return in training: a plan has one type."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy

from ppc._data import Data
from ppc._errors import Error, warn
from ppc._expressions import Domain
from ppc._layers import Layer, fingerprint
from ppc._signature import Signature, read_signature
from ppc._trace import Call, same_structure
from ppc._values import Values


def warn_of_faults(
    calls: list[Call], signatures: list[Signature], data: Data, domain: Domain, max_rows: int
) -> None:
    """A warning, since the job may never evaluate."""
    checked: set[Any] = set()
    for call, trained in zip(calls, signatures, strict=True):
        key = fingerprint(call.layer), call.inputs
        if key in checked or not any(each.training for each in call.layer.modules()):
            continue
        checked.add(key)
        try:
            with _in_eval_mode(call.layer):
                evaluated = read_signature(call, domain, data.typical_point(), max_rows)
            problem = _compare(trained, evaluated, domain)
        except Error as error:
            problem = "; ".join((error.diagnostics[0].message, *error.diagnostics[0].notes))
        if problem:
            warn(
                f"the proof does not hold for eval_step, because of {call.layer.title} in eval "
                f"mode: {problem}"
            )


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


@contextmanager
def _in_eval_mode(layer: Layer) -> Iterator[None]:
    """Not by `eval()`, which some modules override to change their weights."""
    training = [module for module in layer.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
