"""What a layout takes at least. It is read from the uncut model, as if every layer could be cut."""

import functools
import math
from typing import Any

from ppc._choice.layouts import Layout
from ppc._model.model import ADAM_STATES, Model


class Bounds:
    def __init__(self, model: Model, fixed: dict[str, Any]) -> None:
        self._fixed, self._times = fixed, functools.cache(model._times)
        repeats = sum(
            int(math.prod(x.parameter.sizes)) * x.parameter.dtype.itemsize * (len(x.layers) - 1)
            for x in model.ties
        )
        self._weights = sum(each.weights.parameter_bytes for each in model.layers) - repeats
        self._trained = max(0, sum(each.trainable_bytes for each in model.layers) - repeats)

    def time(self, layout: Layout) -> float:
        """Of a step, in nanoseconds."""
        times = self._times(layout.micro, self._fixed["hardware"], layout.tensor)
        work, ranks = sorted(map(sum, times), reverse=True), layout.pipeline
        # Of the largest n x ranks + 1 layers, some rank has n + 1.
        shared = (sum(work[n * ranks - n : n * ranks + 1]) for n in range(-(-len(work) // ranks)))
        time = layout.accumulation * max(sum(work) / ranks, *shared)
        time = max(time, sum(each.forward_us + each.backward_input_us for each in times))
        if self._fixed.get("schedule", "one_f_one_b") in ("one_f_one_b", "gpipe"):
            # A rank does all its work between one microbatch's two passes through those before it.
            time = max(time, sum(work) / (1 - (1 - 1 / layout.accumulation) ** ranks))
        return 1e3 * time

    def state_bytes(self, layout: Layout) -> float:
        """Of the weights, the gradients and the optimizer on the average rank."""
        shards = max(layout.expert, layout.data if layout.zero else 1)
        held = self._weights / (shards if layout.zero == 3 else layout.expert)
        held += self._trained * (1 + self._fixed.get("optimizer_states", ADAM_STATES)) / shards
        return float(held / (layout.pipeline * layout.tensor))
