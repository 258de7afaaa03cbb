"""What a checkpoint keeps for each rank, and whose copy a rank gets under another layout."""

import importlib
import importlib.util
import pickle
import random
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ppc._base.errors import bad_input
from ppc._checkpoint.files import Key, Reader


@dataclass(frozen=True)
class Seat:
    """A rank's place in the job."""

    layers: tuple[str, ...]  # none for a whole model
    replica: int
    replicas: int


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(each)
    else:
        yield value


def same(first: Any, second: Any) -> bool:
    """Equal values may pickle differently, and `==` on tensors or plain objects does not tell."""
    if type(first) is not type(second):
        return False
    if isinstance(first, torch.Tensor):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        first, second = first.cpu().to_dense(), second.cpu().to_dense()
        return bool(((first == second) | (first.isnan() & second.isnan())).all())
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, set | frozenset):
        return bool(first == second)
    if pickle.dumps(first) == pickle.dumps(second):
        return True
    if isinstance(first, str | bytes | int | float) or callable(first):
        return bool(first == second)
    return hasattr(first, "__dict__") and same(first.__reduce_ex__(2), second.__reduce_ex__(2))


def entries(rank: int, extra: Mapping[str, Any] | None, device: torch.device) -> dict[Key, Any]:
    if not isinstance(extra, Mapping | None):
        raise bad_input(f"`extra` is a {type(extra).__name__}", 'pass a dict, as {"step": 100}')
    pickled = {}
    for name, value in (extra or {}).items():
        try:
            pickled[name] = pickle.dumps(value)
        except Exception as error:
            raise bad_input(
                f"`extra[{name!r}]` cannot be pickled: {error}",
                "pass plain data, such as an object's state_dict()",
            ) from error
    return {("ranks", rank, "extra"): pickled, ("ranks", rank, "generators"): _states(device)}


def _states(device: torch.device) -> dict[str, Any]:
    states = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device)
    if "numpy" in sys.modules:
        kind, key, *rest = importlib.import_module("numpy.random").get_state()
        states["numpy"] = (kind, key.tolist(), *rest)  # A list loads without NumPy.
    return states


def set_generators(states: Mapping[str, Any], device: torch.device) -> None:
    if "torch" in states:
        torch.set_rng_state(states["torch"])
    if "python" in states:
        random.setstate(states["python"])
    if "cuda" in states and device.type == "cuda":
        torch.cuda.set_rng_state(states["cuda"], device)
    if "numpy" in states and importlib.util.find_spec("numpy"):
        importlib.import_module("numpy.random").set_state(states["numpy"])


class Inheritance:
    """Finds this rank's values among those of the ranks that saved."""

    def __init__(self, reader: Reader, saved: Sequence[Seat], seat: Seat) -> None:
        self._reader = reader
        self._ranks = range(len(saved))
        self._replica = [
            rank
            for rank, each in enumerate(saved)
            if (each.replica, each.replicas) == (seat.replica, seat.replicas)
        ]
        self._stage = [rank for rank, each in enumerate(saved) if each.layers == seat.layers]
        self.own = next((rank for rank in self._replica if rank in self._stage), None)

    def preference(self) -> list[int]:
        """All ranks that saved, those most like this one first."""
        own = [] if self.own is None else [self.own]
        return list(dict.fromkeys([*own, *self._replica, *self._stage, *self._ranks]))

    def _read(self, topic: str) -> dict[int, dict[str, Any]]:
        ranks = self._ranks if self.own is None else [self.own]
        found = self._reader.read(("ranks", rank, topic) for rank in ranks)
        return {key[1]: value for key, value in found.items()}

    def _source(self, values: Mapping[int, Any]) -> int | None:
        """A value is this rank's if all of its replica had it, or all with its layers, or all."""
        if self.own is not None:
            return self.own
        groups = (self._replica, self._stage, self._ranks)
        return next((ranks[0] for ranks in groups if ranks and _agree(values, ranks)), None)

    def generators(self) -> dict[str, Any]:
        """Ranks that were seeded apart have no common state. Any one of theirs will then do."""
        states, chosen = self._read("generators"), {}
        for kind in {kind for each in states.values() for kind in each}:
            values = {rank: each.get(kind) for rank, each in states.items()}
            source = self._source(values)
            if source is None and self._replica:
                source = self._replica[0]
            if source is not None and values[source] is not None:
                chosen[kind] = values[source]
        return chosen

    def extra(self, without: Collection[str], same_groups: bool) -> dict[str, Any]:
        extras = self._read("extra")
        chosen: dict[str, Any] = {}
        for name in dict.fromkeys(name for each in extras.values() for name in each):
            if name in without:
                continue
            # In a list, which is empty where the rank had no such value.
            values = {
                rank: [pickle.loads(each[name])] if name in each else []
                for rank, each in extras.items()
            }
            source = self._source(values)
            if source is None:
                why = "differed between the ranks that saved it, and the layout has changed"
            elif not same_groups and _is_schedule(values[source]):
                why = "has a learning rate for each parameter group, and the groups have changed"
            else:
                chosen.update((name, each) for each in values[source])
                continue
            raise bad_input(
                f"`extra[{name!r}]` of the checkpoint `{self._reader.folder}` {why}",
                f"load it as it was saved; or pass without=[{name!r}], and rebuild that value",
            )
        return chosen


def _agree(values: Mapping[int, Any], ranks: Sequence[int]) -> bool:
    return all(same(values[ranks[0]], values[rank]) for rank in ranks[1:])


def _is_schedule(value: Any) -> bool:
    """Whether it holds a scheduler's state, whose rates go by the groups' positions."""
    if isinstance(value, Mapping):
        return "_last_lr" in value or "base_lrs" in value or _is_schedule(list(value.values()))
    return isinstance(value, list | tuple) and any(map(_is_schedule, value))
