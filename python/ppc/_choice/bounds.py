"""What a layout takes at least.

It is read from the uncut model, as if every layer could be cut. Simulations then add what the cut
costs.
"""

import functools
import math
from typing import Any

from ppc._choice.layouts import Layout
from ppc._model.model import ADAM_STATES, Model

_ROUNDING = 1 - 1e-6  # A model file has each layer's times in whole nanoseconds.


class Bounds:
    def __init__(self, model: Model, fixed: dict[str, Any]) -> None:
        self._fixed, self._model = fixed, model
        self._times = functools.cache(model._times)
        self._without_cut = functools.cache(self._time_without_cut)
        # What a microbatch takes beyond the uncut model's times, by tensor and expert, and by rows.
        self._cuts: dict[tuple[int, int], dict[int, float]] = {}
        repeats = sum(
            int(math.prod(x.parameter.sizes)) * x.parameter.dtype.itemsize * (len(x.layers) - 1)
            for x in model.ties
        )
        self._weights = sum(each.weights.parameter_bytes for each in model.layers) - repeats
        trained = max(0, sum(each.trainable_bytes for each in model.layers) - repeats)
        # The gradients of 16-bit parameters are summed in 32 bits.
        wider = max(0, sum(sum(each.weights.halves) for each in model.layers) - repeats)
        self._updated = trained * (1 + fixed.get("optimizer_states", ADAM_STATES)) + wider

    def time(self, layout: Layout) -> float:
        """Of a step, in nanoseconds."""
        sizes = layout.micro, layout.tensor, layout.pipeline, layout.accumulation
        time, work = self._without_cut(*sizes)
        # A larger group takes no less for its collectives.
        cuts = (
            _at_least(by_rows, layout.micro)
            for (tensor, expert), by_rows in self._cuts.items()
            if expert <= layout.expert
            if tensor == layout.tensor or (tensor < layout.tensor and expert == 1)
        )
        busy = (work + max(cuts, default=0)) * layout.accumulation / layout.pipeline
        return _ROUNDING * 1e3 * max(time, busy)

    def learn(self, layout: Layout, mean_busy: float) -> None:
        """From a simulation in which nothing is recomputed."""
        if self._model._respreading and self._model._respreading.uses_groups:
            return  # The layers' own collectives may depend on anything.
        uncut = sum(map(sum, self._times(layout.micro, self._fixed["hardware"], layout.tensor)))
        work = mean_busy / 1e3 * layout.pipeline / layout.accumulation
        by_rows = self._cuts.setdefault((layout.tensor, layout.expert), {})
        by_rows.setdefault(layout.micro, work - uncut)

    def recomputation(self, layout: Layout, layers: float) -> float:
        """What so many of the inner layers add to the average rank's step, in nanoseconds."""
        inner = self._times(layout.micro, self._fixed["hardware"], layout.tensor)[1:-1]
        quickest = min((x.forward_us for x in inner if sum(x) > x.forward_us), default=0)
        idle = sum(sum(each) == each.forward_us for each in inner)  # They have no backward pass.
        return 1e3 * max(0, layers - idle) * quickest * layout.accumulation / layout.pipeline

    def state_bytes(self, layout: Layout) -> float:
        """Of the weights, the gradients and the optimizer on the average rank."""
        shards = max(layout.expert, layout.data if layout.zero else 1)
        held = self._weights / (shards if layout.zero == 3 else layout.expert)
        return float((held + self._updated / shards) / (layout.pipeline * layout.tensor))

    def _time_without_cut(
        self, micro: int, tensor: int, ranks: int, accumulation: int
    ) -> tuple[float, float]:
        """Of a step, and of one microbatch in all layers, in microseconds."""
        times = self._times(micro, self._fixed["hardware"], tensor)
        work = sorted(map(sum, times), reverse=True)
        # Of the largest n x ranks + 1 layers, some rank has n + 1.
        shared = (sum(work[n * ranks - n : n * ranks + 1]) for n in range(-(-len(work) // ranks)))
        time = accumulation * max(sum(work) / ranks, *shared)
        time = max(time, sum(each.forward_us + each.backward_input_us for each in times))
        if self._fixed.get("schedule", "one_f_one_b") in ("one_f_one_b", "gpipe"):
            # A rank does all its work between one microbatch's two passes through those before it.
            time = max(time, sum(work) / (1 - (1 - 1 / accumulation) ** ranks))
        return time, sum(work)


def _at_least(by_rows: dict[int, float], rows: int) -> float:
    """Collectives take a fixed time, and one for each row."""
    if rows in by_rows:
        return by_rows[rows]
    low, high = min(by_rows), max(by_rows)
    if low == high:
        return by_rows[low] * min(1, rows / low)
    return by_rows[low] + (by_rows[high] - by_rows[low]) * (rows - low) / (high - low)
