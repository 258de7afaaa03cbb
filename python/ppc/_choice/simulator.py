"""Simulates many layouts of one model, with the work for each kind of layer done once."""

import itertools
import json
from dataclasses import dataclass, replace
from typing import Any

from ppc._base import core
from ppc._costs.costs import Cost
from ppc._model.model import Model
from ppc._model.settings import axes_of


@dataclass(frozen=True)
class _Kinds:
    model: Model  # with the first layer of each kind
    costs: list[Cost]  # likewise
    of_layers: list[int]

    @classmethod
    def of(cls, model: Model, given: dict[str, Any]) -> "_Kinds":
        tied, costs = {name for x in model.ties for name in x.layers}, model._costs_for(given)
        # Layers that were not traced as one differ in the first of these, which is quick to see.
        looks = [
            (id(x.counted), cost, replace(x, name=x.name * (x.name in tied), costs=x.counted))
            for x, cost in zip(model.layers, costs, strict=True)
        ]
        firsts = [looks.index(each) for each in looks]
        kept = sorted(set(firsts))
        return cls(
            replace(model, layers=tuple(model.layers[each] for each in kept)),
            [costs[each] for each in kept],
            [kept.index(each) for each in firsts],
        )


class Simulator:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._kinds: dict[tuple[int, int], _Kinds] = {}
        self._files: dict[object, core.Kinds] = {}

    def run(self, given: dict[str, Any]) -> dict[str, int]:
        """Calls may differ only in the layout's sizes, `recompute` and `schedule`."""
        axes = axes_of(given)
        spread = self._model._spread_over(axes)
        if (key := (id(spread), given["micro"])) not in self._kinds:
            self._kinds[key] = _Kinds.of(spread, given)
        kinds = self._kinds[key]
        if (layout := (key, axes, given["zero"])) not in self._files:
            document = kinds.model._document(given | {"recompute": False}, kinds.costs)
            self._files[layout] = core.Kinds(json.dumps(document), self._model.name)
        recomputed = spread._recomputed(given.get("recompute"))
        marks = [x.name in recomputed for x in spread.layers]
        runs, first = [], 0
        for (kind, mark), alike in itertools.groupby(zip(kinds.of_layers, marks, strict=True)):
            count = len(list(alike))
            runs.append((kind, spread.layers[first].name, count, mark))
            first += count
        return self._files[layout].simulate(runs, given.get("schedule", "").upper())
