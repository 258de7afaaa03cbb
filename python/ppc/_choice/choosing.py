"""Compiles a model, with the best layout that can be proved where the settings leave a choice."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

from ppc._base.errors import Error, bad_input
from ppc._base.garbage import collecting_rarely
from ppc._base.progress import tell
from ppc._choice import reports
from ppc._choice.layouts import Request
from ppc._choice.search import Search
from ppc._model.model import Model
from ppc._model.plan import Choice, Plan, prove
from ppc._model.settings import Settings, checked, left_open, with_cluster, with_hardware

LIMITS = {"memory_bytes", "activation_limit_bytes"}


def compile(model: Model, **settings: Unpack[Settings]) -> Plan:
    """Partitions and schedules the model, and proves the plan. Raises `Error` with every fault.

    It talks to no other rank: equal models and settings give equal plans, and with "auto" they do
    on equal devices.
    """
    if not isinstance(model, Model):
        raise bad_input(
            f"a {type(model).__name__} cannot be compiled", "pass it to ppc.capture first"
        )
    given = with_hardware(checked(settings), model.device_type)
    if not left_open(given):
        return prove(model, with_cluster(given))
    request = Request.of(given | device_limit(given, is_open(model)), model.example_rows)
    if request.fixed.keys() & LIMITS and any(each.sampled for each in model.layers):
        raise bad_input(
            "the memory of these layers is known only for the example's rows",
            'pass "auto" to ppc.parallelize itself',
        )
    plan, _ = choose(model, request.for_model(model), lambda chosen: prove(model, chosen))
    tell(str(plan.choice))
    return plan


def is_open(model: Model) -> bool:
    return any(each.typical is not None for each in model.dims)


def device_limit(given: dict[str, Any], has_open_sizes: bool) -> dict[str, Any]:
    """The settings that hold a choice to a GPU's memory, unless the user gives the limit."""
    if "memory_bytes" in given or not given["hardware"].total_bytes:
        return {}
    estimates = has_open_sizes and not given.keys() & LIMITS
    return {"memory_bytes": given["hardware"].usable_bytes, "estimates_peak": estimates}


@collecting_rarely()
def choose(
    model: Model, request: Request, make: Callable[[dict[str, Any]], Plan]
) -> tuple[Plan, dict[str, Any]]:
    """The plan, and the settings from which `make` has proved it."""
    search = Search(model, request)
    refused: set[tuple[int, ...]] = set()
    for candidate in search.ranked():
        layout, settings = candidate.layout, candidate.settings(request)
        # The types depend on these sizes alone.
        if (sizes := (layout.micro, layout.data, layout.tensor, layout.expert)) in refused:
            continue
        try:
            plan = make(settings)
        except Error as error:
            if error.code == "out-of-memory":
                search.note_too_large(candidate, error)
            else:
                refused.add(sizes)
                search.failures.insert(0, (layout, error))
            continue
        chosen = reports.keywords(candidate, request)
        chose_replicas = request.chooses_replicas or "data" in request.open
        plan.choice = Choice(chosen, reports.summary(plan, chosen, request), chose_replicas)
        return plan, settings
    if refused or not (leanest := search.leanest()):
        raise reports.nothing_runs(request, search.failures, len(model.layers))
    raise reports.nothing_fits(request, leanest, _what_would_fit(model, request))


def _what_would_fit(model: Model, request: Request) -> dict[str, Any]:
    """Values for the settings that save memory, where the user has not left those open."""
    names = {"zero", "recompute"} | (set() if request.mixes_rows else {"micro", "accumulation"})
    if request.open & {"micro", "accumulation"} and request.chooses_micro:
        names -= {"micro", "accumulation"}
    if not (names := names - request.open):
        return {}
    fixed = {name: each for name, each in request.fixed.items() if name not in names}
    wider = replace(request, fixed=fixed, open=request.open | names)
    best = next(Search(model, wider).ranked(), None)
    return reports.keywords(best, wider) if best else {}
