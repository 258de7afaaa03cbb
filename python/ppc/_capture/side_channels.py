"""Refuses a layer whose results depend on something that another layer leaves behind.

That works in one process. In a pipeline the other layer may be on another rank, or at work on
another microbatch, and the loss would be wrong without a word.

Each layer first runs alone, which shows what it leaves. A layer that can reach another's side
effects then runs amid them, and amid other values in their stead, since a later step may leave
those. Its outputs and gradients must be computed just as when it ran alone.

Both may begin in a later step, as under `if self.calls > 1000:`. So it is all done again with each
comparison of a changing number going both ways.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Any, NoReturn

import torch

from ppc._base.errors import bad_input
from ppc._base.expressions import Point
from ppc._base.progress import progress
from ppc._capture.layer_runs import USUAL, Outcome, Scene, SideEffect, run_amid
from ppc._capture.twins import Twins
from ppc._fakes.fake_run import Call, is_check, needs_data
from ppc._fakes.guesses import Heard
from ppc._fakes.labels import Mark, Probe, storage_of
from ppc._fakes.signature import Signature
from ppc._fakes.ways import Ways
from ppc._state.containers import Container, Slot
from ppc._state.objects import ABSENT, in_library, map_members, same

_PROBES = (USUAL, Probe(True, 1_000_003.0), Probe(False, -1_000_003.0))
_MOST_POINTS = 4  # of a layer's paths
_MOST_SUSPECTS = 32


@dataclass(frozen=True)
class Survey:
    """What a layer does when it runs alone."""

    call: Call
    points: tuple[Point, ...]
    side_effects: tuple[SideEffect, ...]
    passed: dict[int, int]
    outcomes: tuple[Outcome, ...]
    counters: tuple[SideEffect, ...] = ()  # the numbers that each of its runs changes
    numbers: tuple[SideEffect, ...] = ()  # as in a Scene

    @property
    def sites(self) -> set[int]:
        return {answer.site for each in self.outcomes for answer in each.heard.answers}

    @property
    def works(self) -> bool:
        return any(each.error is None for each in self.outcomes)

    def refuse_side_losses(self) -> None:
        for outcome in self.outcomes:
            if outcome.side_loss:
                raise outcome.side_loss


def survey(call: Call, point: Point) -> Survey:
    """It comes before any other run of the layer, so that those can be undone as well."""
    surveys = []
    for unpack in call.layer.ways_to_call(call.inputs.layout):
        surveys.append(_extended(Survey(replace(call, unpack=unpack), (), (), {}, ()), point))
        if surveys[-1].works:
            return surveys[-1]
    return surveys[0]


def complete(first: Survey, signature: Signature) -> Survey:
    """Adds the paths on which the layer writes to other containers."""
    result = replace(first, call=replace(first.call, unpack=signature.unpack))
    for point, slots in signature.runs[:_MOST_POINTS]:
        if not (result.works and slots <= {each.slot for each in result.side_effects}):
            result = _extended(result, point)
    points = tuple(point for point, _ in signature.runs[:_MOST_POINTS])
    return replace(result, points=points)


def _extended(known: Survey, point: Point) -> Survey:
    call = known.call
    runs = list(_each_way(call, Scene(point, numbers=known.numbers)))
    if any(outcome.error is None for _, outcome in runs):
        runs = [(scene, outcome) for scene, outcome in runs if not is_check(outcome.error)]
    found = [each for scene, outcome in runs for each in _left(call, scene, outcome.side_effects)]
    outcomes, counters = [outcome for _, outcome in runs], []
    for scene, outcome in runs:
        once = {x.slot: x for x in outcome.side_effects if isinstance(x.target, Container)}
        if once and outcome.error is None:  # What it left may send its next run another way.
            twice = replace(scene, microbatches=2)
            later = run_amid(call, twice).side_effects
            counters += [once[x.slot] for x in later if x.slot in once and _counts(once[x.slot], x)]
            slots = {each.slot for each in found}
            found += _left(call, twice, [each for each in later if each.slot not in slots])
    return replace(
        known,
        points=(*known.points, point),
        side_effects=(*known.side_effects, *found),
        passed=known.passed | {key: x for each in outcomes for key, x in each.passed.items()},
        outcomes=(*known.outcomes, *outcomes),
        counters=(*known.counters, *counters),
    )


def _each_way(call: Call, start: Scene) -> Iterator[tuple[Scene, Outcome]]:
    ways = Ways()
    for way in ways:
        scene, modules = replace(start, way=way), set(sys.modules)
        outcome = run_amid(call, scene)
        if outcome.filled_cache or not all(map(in_library, set(sys.modules) - modules)):
            # There is more to reach now, and what an import has set up is no side effect.
            call.containers.cache_clear()  # type: ignore[attr-defined]
            outcome = run_amid(call, scene)
        ways.note(way, outcome.heard, outcome.error is None)
        yield scene, outcome


def _counts(first: SideEffect, second: SideEffect) -> bool:
    return {type(first.value), type(second.value)} <= {int, float} and first.value != second.value


def _left(call: Call, scene: Scene, found: list[SideEffect]) -> list[SideEffect]:
    kept = _merely_kept(call, scene, found)
    return [each for each in found if each.slot not in kept]


def _merely_kept(call: Call, scene: Scene, found: list[SideEffect]) -> set[Slot]:
    """Where the layer assigns what it found there, as when it saves and restores a setting."""
    changed = {each.slot for each in found if not each.is_unchanged}
    doubtful = [each for each in found if each.slot not in changed]
    others = {each.slot: replace(each, value=_varied(USUAL, each.value)) for each in doubtful}
    if not others:
        return set()
    outcome = run_amid(call, replace(scene, planted=[*scene.planted, *others.values()]))
    return others.keys() - {each.slot for each in outcome.side_effects if not each.is_unchanged}


def check(surveys: Sequence[Survey], earlier: Sequence[Survey] = ()) -> None:
    """`earlier` are surveys of the same layers in training, if these are for evaluation."""
    _check_all(surveys, earlier)
    numbers = [counter for each in surveys for counter in each.counters]
    later = [_in_later_steps(each, numbers) for each in surveys]
    if any(each.numbers for each in later):
        _check_all(later, earlier, looks_ahead=True)


def _in_later_steps(now: Survey, numbers: list[SideEffect]) -> Survey:
    if not (reached := _within_reach(now.call, numbers)):
        return now
    later = _extended(replace(now, numbers=tuple(reached)), now.points[0])
    later.refuse_side_losses()
    return now if later.sites <= now.sites else replace(later, points=now.points)


def _check_all(
    surveys: Sequence[Survey], earlier: Sequence[Survey], looks_ahead: bool = False
) -> None:
    checked: Twins[None] = Twins()
    attributes: list[SideEffect] = []
    with progress("checking what layers share", len(surveys)) as report:
        for index, reader in enumerate(surveys):
            call = reader.call
            report(index, call.layer.title)
            # In the order in which they write, between two runs of the reader.
            writers = [x for run in (earlier, surveys) for x in (*run[index + 1 :], *run[:index])]
            foreign = _within_reach(call, _side_effects_of(writers)) + attributes
            if looks_ahead:  # A made-up answer may keep the reader from renewing a shared table.
                own = {each.slot for each in reader.side_effects}
                foreign = [each for each in foreign if each.has_data or each.slot not in own]
            points = tuple(tuple(each.items()) for each in reader.points)
            setting = call.inputs, points, frozenset(each.slot for each in foreign)
            if foreign and not checked.has(call.layer, setting):
                checked.trace(call.layer, setting, partial(_check_reader, reader, foreign))
            attributes = _attributes_after(reader, attributes)


def explain_failure(reader: Survey, earlier: Sequence[Survey]) -> None:
    """For a layer that fails alone: says so if it misses what an earlier one leaves."""
    attributes: list[SideEffect] = []
    for each in earlier:
        attributes = _attributes_after(each, attributes)
    if foreign := _within_reach(reader.call, _side_effects_of(earlier)) + attributes:
        _check_reader(reader, foreign)


def _side_effects_of(writers: Sequence[Survey]) -> list[SideEffect]:
    return [x for each in writers for x in each.side_effects if not isinstance(x.target, int)]


def _within_reach(call: Call, found: list[SideEffect]) -> list[SideEffect]:
    holders = [container.holder for container in call.containers()] if found else []
    reach = {*map(id, holders), *(storage_of(x) for x in holders if isinstance(x, torch.Tensor))}
    return [each for each in found if each.slot[0] in reach]


def _attributes_after(layer: Survey, on_inputs: list[SideEffect]) -> list[SideEffect]:
    passed = [
        replace(each, target=output)
        for output, given in layer.passed.items()
        for each in on_inputs
        if each.target == given
    ]
    return passed + [each for each in layer.side_effects if isinstance(each.target, int)]


def _check_reader(reader: Survey, foreign: list[SideEffect]) -> None:
    own = [each.target for each in reader.side_effects if isinstance(each.target, Container)]
    fragile: dict[Probe, set[Slot]] = {probe: set() for probe in _PROBES}
    for point in reader.points:
        # What the layer takes into its own state shows only in its next run.
        twice = reader.side_effects and point is reader.points[0]
        scene = Scene(point, restored=own, microbatches=2 if twice else 1, watch=False)
        ways = Ways()
        for way in ways:
            comparison = _Comparison(
                reader, replace(scene, way=way, numbers=reader.numbers), fragile
            )
            comparison.run(foreign)
            ways.note(way, comparison.heard, comparison.alone.error is None)


class _Comparison:
    def __init__(self, reader: Survey, scene: Scene, fragile: dict[Probe, set[Slot]]) -> None:
        self._fragile = fragile  # where that probe makes the reader raise
        self._reader = reader
        self._scene = scene
        self.alone = run_amid(reader.call, scene)
        self.heard: Heard = self.alone.heard  # and what it asks only amid side effects
        self._fails_check = reader.works and is_check(self.alone.error)

    def run(self, foreign: list[SideEffect]) -> None:
        last = list({each.slot: each for each in foreign}.values())
        self._compare(last, USUAL, real=True)
        if self._fails_check:
            return
        values = {each.slot: each.value for each in last}
        first = list({each.slot: each for each in reversed(foreign)}.values())
        if any(not same(each.value, values[each.slot]) for each in first):
            self._compare(first, USUAL)
        undone = [replace(x, value=x.before) for x in first if isinstance(x.target, Container)]
        missing = self._compare(undone, USUAL)
        # What the reader builds when it is missing, and then leaves alone, never varies.
        built = {each.slot for each in (*self._reader.side_effects, *missing.side_effects)}
        if built & values.keys():
            own = [each for each in missing.side_effects if isinstance(each.target, Container)]
            call = self._reader.call
            scene = replace(self._scene, planted=last + own, microbatches=1, watch=True)
            written = run_amid(call, scene).side_effects
            built -= {each.slot for each in written} - _merely_kept(call, scene, written)
        varying = [each for each in last if each.slot not in built or each.has_data]
        for probe in _PROBES:
            if chosen := [each for each in varying if each.slot not in self._fragile[probe]]:
                self._vary(last, chosen, probe)

    def _vary(self, last: list[SideEffect], chosen: list[SideEffect], probe: Probe) -> None:
        slots = {each.slot for each in chosen}
        varied = [replace(each, value=_varied(probe, each.value)) for each in chosen]
        outcome = self._compare(varied + [each for each in last if each.slot not in slots], probe)
        if outcome.error is None or self.alone.error:
            return
        if len(chosen) == 1:
            self._fragile[probe] |= slots
        else:
            for half in (chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]):
                self._vary(last, half, probe)  # Code that only logs one must not hide the others.

    def _run_amid(self, planted: list[SideEffect], probe: Probe) -> Outcome:
        scene = replace(self._scene, planted=planted, probe=probe)
        return run_amid(self._reader.call, scene)

    def _compare(self, planted: list[SideEffect], probe: Probe, real: bool = False) -> Outcome:
        outcome = self._run_amid(planted, probe)
        sites = {each.site for each in self.heard.answers}
        self.heard.answers += [each for each in outcome.heard.answers if each.site not in sites]
        self.heard.drew |= outcome.heard.drew
        if self._differs(outcome, real):
            self._refuse(planted, lambda x: self._differs(self._run_amid([x], probe), real))
        return outcome

    def _differs(self, outcome: Outcome, real: bool) -> bool:
        """Code that logs or checks a value may fail on one that the writer would never leave."""
        alone = self.alone
        if alone.error is not None:
            return outcome.error is None and not (self._fails_check and outcome.probed)
        if (error := outcome.error) is not None:
            if isinstance(error, Exception) and needs_data(error):
                return real and "numpy" in str(error)  # `.numpy()` raises a plain RuntimeError.
            return outcome.kernel_failed or (real and not outcome.probed)
        keys = {key for key, _ in alone.results.items() ^ outcome.results.items()}
        if not keys:
            return False
        again = self._run_amid([], USUAL).results  # Some differ anyway, as a time would.
        return any(again.get(key) == alone.results.get(key) for key in keys)

    def _refuse(self, planted: list[SideEffect], matters: Callable[[SideEffect], bool]) -> NoReturn:
        layer = self._reader.call.layer
        culprit = next(filter(matters, planted[:_MOST_SUSPECTS]), planted[0])
        raise bad_input(
            f"{layer.title} uses a value that was left by layer `{culprit.writer}` in "
            f"{culprit.name}, which may be on another rank or at work on another microbatch",
            "return it as a tensor beside the output, and have each layer between pass it on; set "
            "what is the same for a whole step before train_step, on every rank",
            layer.location_of(self.alone.error),
        ) from None


def _varied(probe: Probe, value: Any) -> Any:
    return value if value is ABSENT else map_members(value, partial(_other, probe))


def _other(probe: Probe, value: Any) -> Any:
    """A neighbour for the usual probe, and else an extreme."""
    near = probe is USUAL
    if isinstance(value, Mark):
        return replace(value, label=value.label + 1, values=None, constant=False, view=None)
    if isinstance(value, bool):
        return not value if near else probe.truth
    if isinstance(value, Enum):
        others = [each for each in type(value) if each is not value] or [value]
        return others[_PROBES.index(probe) % len(others)]
    if type(value) in (int, float):
        return value + 1 if near else type(value)(probe.number)
    if type(value) is str:
        return value + "?" if near or probe.truth else ""
    return value
