"""Ranks layouts by their simulated step, and works only on those that could still be the best."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ppc._base.errors import Error
from ppc._base.progress import progress
from ppc._choice.bounds import Bounds
from ppc._choice.layouts import Layout, Request
from ppc._choice.simulator import Simulator
from ppc._model.model import Model
from ppc._model.settings import axes_of

# The compiler's own search is too slow for every layout. These stand in for it, but for a few.
# Each has the least that it is taken to hold, as a share of the first one's activations.
_NAMED = {"one_f_one_b": 1, "zb_h1": 0.9, "zb_v": 0.8, "interleaved_zb": 0.8, "v_min": 0.3}
_SEARCHED = 3
_LEANEST_TRIED = 8
_LIMITS = ("memory_bytes", "activation_limit_bytes")


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    schedule: str | None  # None where that is not ours to choose, and likewise below
    recomputed: tuple[str, ...] | None
    # Times are in nanoseconds.
    time: float = math.inf
    mean_busy: float = 0  # over the ranks, so no schedule or split takes less
    data_time: float = 0  # what it waits for the other replicas
    needs: tuple[int, int] = (0, 0)  # bytes, for each of the limits

    def settings(self, request: Request) -> dict[str, Any]:
        chosen = {"recompute": self.recomputed, "schedule": self.schedule}
        return request.settings(self.layout) | {k: x for k, x in chosen.items() if x is not None}


Task = Callable[[], object]


class Search:
    """One queue has results under their times, and tasks under times that theirs cannot beat."""

    def __init__(self, model: Model, request: Request) -> None:
        self.failures: list[tuple[Layout, Error]] = []  # other than for want of memory
        self._layouts = list(request.layouts(model))
        self._model, self._request, self._fixed = model, request, request.fixed
        self._bounds = Bounds(model, request.fixed)
        self._limits = [request.fixed.get(name, math.inf) for name in _LIMITS]
        self._queue: list[tuple[float, Layout, int, Candidate | Task]] = []
        self._numbers = itertools.count()
        self._too_large: list[Candidate] = []
        self._uncut: list[Layout] = []  # for which the layers could not be captured
        self._simulator = Simulator(model)
        self._searches_schedule = request.fixed.get("schedule") == "auto"
        may_recompute = "recompute" in request.open and min(self._limits) < math.inf
        # The counts go through the inner layers, and the last adds the two ends.
        self._most_recomputed = max(1, len(model.layers) - 1) if may_recompute else 0

    def ranked(self) -> Iterator[Candidate]:
        """Those that fit, fastest first."""
        for layout in self._layouts:
            if self._bounds.state_bytes(layout) <= self._limits[0]:
                self._queue_layout(layout)
        has_searched, has_offered, seen = not self._searches_schedule, False, set()
        with progress("comparing layouts", len(self._queue)) as report:
            while self._queue:
                _, layout, _, entry = heapq.heappop(self._queue)
                seen.add(layout)
                if not isinstance(entry, Candidate):
                    report(len(seen), "")
                    entry()
                elif not has_searched and layout.pipeline > 1 and entry.schedule != "auto":
                    has_searched = True
                    self._add(entry.time, layout, entry)
                    results = (x for *_, x in sorted(self._queue) if isinstance(x, Candidate))
                    self._search_schedules(results)
                else:
                    has_offered = True
                    yield entry
        if not has_offered:
            self._try_leanest()
            yield from (x for *_, x in sorted(self._queue) if isinstance(x, Candidate))

    def leanest(self) -> Candidate | None:
        """Of those that do not fit."""
        return min(self._too_large, key=self._excess, default=None)

    def note_too_large(self, candidate: Candidate, error: Error) -> None:
        """For one that the compiler or the verifier has turned down."""
        needs = list(candidate.needs)
        for witness in (each.witness for each in error.diagnostics):
            if witness.get("limit_bytes") in self._limits:
                needs[self._limits.index(witness["limit_bytes"])] = witness["needed_bytes"]
        self._too_large.append(replace(candidate, needs=(needs[0], needs[1])))

    def _add(self, time: float, layout: Layout, entry: Candidate | Task) -> None:
        heapq.heappush(self._queue, (time, layout, next(self._numbers), entry))

    def _excess(self, candidate: Candidate) -> float:
        return float(max(x / limit for x, limit in zip(candidate.needs, self._limits, strict=True)))

    def _schedules(self, layout: Layout) -> Sequence[str | None]:
        if not self._searches_schedule:
            return [None]
        if self._fixed.keys() & {"stages_per_rank", "placement", "layers_per_stage"}:
            return ["auto"]
        return list(_NAMED)[: None if layout.pipeline > 1 else 1]

    def _queue_layout(self, layout: Layout) -> None:
        time = self._bounds.time(layout)
        self._add(time, layout, partial(self._begin, layout, time))

    def _begin(self, layout: Layout, queued_at: float) -> None:
        # Other layouts may have raised its bound meanwhile, and that can save a capture.
        if self._bounds.time(layout) > queued_at:
            self._queue_layout(layout)
            return
        first, *others = self._schedules(layout)
        if not (plain := self._begin_schedule(layout, first)):
            return
        recomputed = self._model._recomputed(plain.settings(self._request).get("recompute"))
        if plain.mean_busy and not recomputed:
            self._bounds.learn(layout, plain.mean_busy)
        (peak, held), least = plain.needs, max(plain.mean_busy, queued_at)
        for each in others:
            spared = int(held * (1 - _NAMED[str(each)]))
            more = self._time_to_fit(replace(plain, needs=(peak - spared, held - spared)), 0)
            self._add(least + more, layout, partial(self._begin_schedule, layout, each))

    def _time_to_fit(self, candidate: Candidate, count: int) -> float:
        """What recomputation must add, about or more, to one that recomputes `count` layers."""
        over = max(x - limit for x, limit in zip(candidate.needs, self._limits, strict=True))
        layout, held = candidate.layout, candidate.needs[1]
        if over <= 0 or not held or not self._most_recomputed:
            return 0
        # A layer frees its share of the activations. The fullest rank may get one early for each
        # of its two stages.
        layers = min(1, over / held) * (self._most_recomputed - 1 - count) - 2 * layout.pipeline
        return self._bounds.recomputation(layout, layers)

    def _begin_schedule(self, layout: Layout, schedule: str | None) -> Candidate | None:
        plain = self._try(Candidate(layout, schedule, self._recomputed(0)))
        # From stage 2 on, the memory that recomputation frees can save gathers and scatters.
        if plain and self._most_recomputed and (self._excess(plain) > 1 or layout.zero >= 2):
            self._queue_halving(plain, 0, None)
        return plain

    def _queue_halving(self, below: Candidate, low: int, best: tuple[int, float] | None) -> None:
        """Halves its way to the count of recomputed layers with the shortest step that fits.

        `below` recomputes `low`, which is too few. `best` is the best count so far, and its time.
        """
        if (best[0] if best else self._most_recomputed + 1) - low <= 1:
            return
        count = (low + best[0]) // 2 if best else self._most_recomputed

        def halve() -> None:
            found = self._try(replace(below, recomputed=self._recomputed(count)))
            if found and self._excess(found) <= 1 and (not best or found.time <= best[1]):
                self._queue_halving(below, low, (count, found.time))
            elif found and best:
                self._queue_halving(found, count, best)

        time = below.time if below.time < math.inf else self._bounds.time(below.layout)
        time += self._time_to_fit(below, low) - (below.data_time if below.layout.zero >= 2 else 0)
        self._add(time, below.layout, halve)

    def _search_schedules(self, candidates: Iterable[Candidate]) -> None:
        """For the first few, whose layouts differ."""
        distinct: dict[Layout, Candidate] = {}
        for each in (each for each in candidates if each.layout.pipeline > 1):
            distinct.setdefault(each.layout, each)
        for each in list(distinct.values())[:_SEARCHED]:
            self._try(replace(each, schedule="auto"))

    def _try_leanest(self) -> None:
        """So that an error can say what they need. With a searched schedule, one may even fit."""
        state, recomputed = self._bounds.state_bytes, self._recomputed(self._most_recomputed)
        passed_over = (each for each in self._layouts if state(each) > self._limits[0])
        by_size = sorted(passed_over, key=lambda x: (x.micro, state(x), x))
        tried = (
            [self._try(Candidate(layout, x, recomputed)) for x in self._schedules(layout)]
            for layout in by_size
        )
        list(itertools.islice(filter(any, tried), _LEANEST_TRIED))
        if self._searches_schedule:
            self._search_schedules(sorted(self._too_large, key=self._excess))

    def _recomputed(self, count: int) -> tuple[str, ...] | None:
        """Evenly spread."""
        names = [each.name for each in self._model.layers]
        if "recompute" not in self._request.open:
            return None
        if count and count == self._most_recomputed:
            return tuple(names)
        return tuple(names[1 + each * (len(names) - 2) // count] for each in range(count))

    def _try(self, candidate: Candidate) -> Candidate | None:
        """Simulates it, and queues it if it fits. Gives None if it cannot run in any memory."""
        layout = candidate.layout
        if self._is_uncut(layout):
            return None
        given = candidate.settings(self._request)
        try:
            self._spread(layout, given)
            found = self._simulator.run(given)
        except Error as error:
            if error.code == "internal-error":
                raise
            if error.code != "out-of-memory":
                self.failures.append((layout, error))
                return None
            self.note_too_large(Candidate(layout, candidate.schedule, candidate.recomputed), error)
            return self._too_large[-1]
        needs = found.pop("peak_bytes"), found.pop("activation_bytes")
        candidate = replace(candidate, needs=needs, **found)  # type: ignore[arg-type]
        if self._excess(candidate) <= 1:
            self._add(candidate.time, layout, candidate)
        else:
            self._too_large.append(candidate)
        return candidate

    def _spread(self, layout: Layout, given: dict[str, Any]) -> None:
        """The model is traced again only for a new pair of tensor and expert sizes."""
        try:
            self._model._spread_over(axes_of(given))
        except Error:
            self._uncut.append(layout)
            raise

    def _is_uncut(self, layout: Layout) -> bool:
        if self._model._respreading and self._model._respreading.uses_groups:
            return any((x.tensor, x.expert) == (layout.tensor, layout.expert) for x in self._uncut)
        # What ppc cannot cut into some parts, it cannot cut into a multiple of them.
        return any(layout.tensor % x.tensor == layout.expert % x.expert == 0 for x in self._uncut)
