"""Remembers what the runs of a layer found, for the layers that would run in just the same way.

Those agree with it in all that its runs read. So an index that is only stored does not tell blocks
apart, and one that any of the runs reads does.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

from ppc._base.fingerprints import IDENTITY, fingerprint
from ppc._base.layers import Layer
from ppc._state.reads import Reads, noting_reads

Result = TypeVar("Result")


class Twins(Generic[Result]):
    """A `setting` has all else on which the runs depend."""

    def __init__(self) -> None:
        self._known: dict[Hashable, dict[Reads, dict[Any, Result]]] = {}

    def has(self, layer: Layer, setting: Hashable) -> bool:
        return any(True for _ in self._matches(layer, setting))

    def find(self, layer: Layer, setting: Hashable) -> Result | None:
        return next(self._matches(layer, setting), None)

    def trace(self, layer: Layer, setting: Hashable, run: Callable[[], Result]) -> Result:
        with noting_reads(_classes_in(layer)) as reads:
            result = run()
        results = self._known.setdefault(setting, {}).setdefault(reads[0], {})
        results[fingerprint(layer, reads[0].counts)] = result
        return result

    def _matches(self, layer: Layer, setting: Hashable) -> Iterator[Result]:
        for reads, results in self._known.get(setting, {}).items():
            if (key := fingerprint(layer, reads.counts)) in results:
                yield results[key]


def _classes_in(layer: Layer) -> set[type]:
    kinds = set()

    def note(owner: Any, name: str) -> bool:
        kinds.add(type(owner))
        return name != IDENTITY

    fingerprint(layer, note)
    return kinds
