"""Words a choice, or why there is none."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ppc._base.errors import Diagnostic, Error, bad_input
from ppc._choice.layouts import Layout, Request
from ppc._choice.search import Candidate
from ppc._model.plan import Plan

_SIZES = ("pipeline", "tensor", "expert", "data", "zero", "micro", "accumulation")


def keywords(candidate: Candidate, request: Request) -> dict[str, Any]:
    settings = candidate.settings(request)
    found = {name: settings[name] for name in (*_SIZES, "global_batch")}
    if candidate.recomputed is not None:
        found["recompute"] = list(candidate.recomputed)
    return found | ({"schedule": settings["schedule"]} if "schedule" in settings else {})


def summary(plan: Plan, chosen: Mapping[str, Any], request: Request) -> str:
    simulation, fixed = plan.simulate(), request.fixed
    seconds = simulation.step_seconds
    step = f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"
    parts = [f"chose {_listed(chosen)}", f"about {step} a step on {fixed['hardware'].name}"]
    if "memory_bytes" in fixed:
        peak = f"{_size(max(simulation.peak_bytes))} of {_size(fixed['memory_bytes'])}"
        dims = plan.model.dims if plan.model else ()
        sizes = ", ".join(f"{each.name} = {each.largest}" for each in dims)
        if any(line.startswith("the peak") for line in plan.proved):
            parts.append(f"a proved peak of {peak}" + (f", up to {sizes}" if sizes else ""))
        elif plan.estimated:
            parts.append(f"an estimated peak of {peak} at {sizes}, and more for larger sizes")
        else:
            parts.append(f"a peak of at least {peak}")
    return "; ".join(filter(None, [*parts, request.restriction]))


def nothing_runs(request: Request, failures: Sequence[tuple[Layout, Error]], layers: int) -> Error:
    restriction = tuple(filter(None, [request.restriction]))
    if failures:
        layout, error = failures[0]
        first, *others = error.diagnostics
        note = f"no layout that the settings allow can run; this is {_listed(layout._asdict())}"
        return Error([replace(first, notes=(*first.notes, note, *restriction)), *others])
    fixed = {name: request.fixed[name] for name in _SIZES if name in request.fixed}
    error = bad_input(
        f"no layout of {layers} layers on {request.world} ranks has a global batch of "
        f"{request.fixed['global_batch']}" + (f", with {_listed(fixed)}" if fixed else ""),
        "the ranks are pipeline x tensor x data, with a layer for each stage, and the global batch "
        "is micro x accumulation x data; "
        + ("give micro and data as numbers" if restriction else 'leave more of these as "auto"'),
    )
    return Error([replace(error.diagnostics[0], notes=restriction)])


def nothing_fits(request: Request, leanest: Candidate, would_fit: Mapping[str, Any]) -> Error:
    fixed = request.fixed
    limits = zip(("memory_bytes", "activation_limit_bytes"), leanest.needs, strict=True)
    name, needed = next(each for each in limits if each[1] > fixed.get(each[0], each[1]))
    remedies = [f"it fits with {_listed(would_fit)}"] if would_fit else []
    if request.restriction:
        remedies.append("give micro and data as numbers, if you accept that they change the result")
    if closed := [x for x in ("pipeline", "tensor") if x not in request.open and request.world > 1]:
        remedies.append(f'leave {" and ".join(closed)} as "auto"')
    remedies.append("use more ranks, a shorter example or 16-bit weights")
    is_users = "estimates_peak" not in fixed or name != "memory_bytes"
    remedies.append(f"raise {name} to {needed}" if is_users else "use devices with more memory")
    room = f"that limit is the {fixed['hardware'].name}'s memory, less room for CUDA and NCCL"
    return Error(
        [
            Diagnostic(
                "out-of-memory",
                f"no layout fits in {_size(fixed[name])}: the leanest needs {_size(needed)}",
                "; or ".join(remedies),
                notes=(
                    f"the leanest is {_listed(keywords(leanest, request))}",
                    *filter(None, [request.restriction, "" if is_users else room]),
                ),
                witness={"needed_bytes": needed, "limit_bytes": fixed[name]},
            )
        ]
    )


def _listed(settings: Mapping[str, Any]) -> str:
    def text(name: str, value: Any) -> str:
        if name != "recompute":
            return f"{name}={value}"
        return f"{len(value)} layer{'s' * (len(value) != 1)} recomputed"

    return ", ".join(text(*each) for each in settings.items())


def _size(count: float) -> str:
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        count /= 1024
        if count < 1024 or unit == "TiB":
            break
    return f"{count:.2f} {unit}"
