"""The compiler and the verifier, which are those of the `ppc` command."""

import functools
import json
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from ppc._base import library
from ppc._base.errors import Error, read_diagnostics
from ppc._base.records import Job, Layer, Stage

Path = str | os.PathLike[str]


def _call(name: str, /, **arguments: Any) -> Any:
    answer = library.answer(name, **arguments)
    if "faults" in answer:
        raise Error(read_diagnostics(answer["faults"]))
    return answer["value"]


class _Held:
    """Owns an object of the library's."""

    def __init__(self, address: int) -> None:
        self.address = address
        # At exit, a thread may still be using it.
        weakref.finalize(self, _call, "release", held=address).atexit = False  # type: ignore[misc]

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} of ppc's cannot be copied or pickled")


class Proof(_Held):
    """A plan that the verifier has proved."""

    def __init__(self, record: Any) -> None:
        super().__init__(record["held"])
        self.proved: list[str] = record["proved"]
        self.assumed: list[str] = record["assumed"]
        self.estimated: list[str] = record["estimated"]
        self.warnings = read_diagnostics(record["warnings"])
        self.digest: str = record["digest"]
        self.model_json: str = record["model_json"]
        self.job = Job.read(record["job"])
        self.stages = [Stage(**each) for each in record["stages"]]
        self.layers = [copy for x in record["layers"] for copy in [Layer.read(x)] * x["repeat"]]
        self.ties: list[list[int]] = record["ties"]  # the layers that hold each

    def simulate(self) -> tuple[int, float, list[int], list[tuple[str, int]]]:
        """The step's nanoseconds, the bubble, each rank's peak, and the step's parts."""
        return tuple(_call("simulate", held=self.address))

    def save(self, path: Path) -> None:
        _call("save_plan", held=self.address, path=list(os.fsencode(path)))


def compile(model: str, name: str, effort: int) -> Proof:
    return Proof(_call("compile", model=model, name=name, effort=effort))


def load_plan(path: Path) -> Proof:
    return Proof(_call("load_plan", path=list(os.fsencode(path))))


def save_model(model: str, path: Path) -> None:
    _call("save_model", model=model, path=list(os.fsencode(path)))


class Kinds(_Held):
    """A model with each kind of layer once, from which a search simulates many."""

    def __init__(self, model: str, name: str) -> None:
        super().__init__(_call("new_kinds", model=model, name=name))

    def simulate(self, runs: list[tuple[int, str, int, bool]], schedule: str) -> dict[str, int]:
        return dict(_call("simulate_runs", held=self.address, runs=runs, schedule=schedule))


class Prover(_Held):
    def __init__(self) -> None:
        super().__init__(_call("new_prover"))

    def find(
        self, ranges: Sequence[tuple[str, int, int]], conditions: Sequence[str]
    ) -> dict[str, int] | None:
        """The smallest values for which all conditions hold, if there are any."""
        found = _call("find", held=self.address, ranges=ranges, conditions=conditions)
        return None if found is None else dict(found)


@dataclass(frozen=True)
class Device:
    name: str
    memory_gib: float
    half_tflops: float
    single_tflops: float
    share_of_peak: float
    memory_bytes_per_second: float

    def links(self, devices_per_node: int, internode_gbps: float) -> dict[str, Any]:
        """As `Cluster.network` of a model file."""
        sizes = {"devices_per_node": devices_per_node, "internode_gbps": float(internode_gbps)}
        return dict(json.loads(_call("links", device=self.name, **sizes)))


@functools.cache
def devices() -> tuple[Device, ...]:
    return tuple(Device(**each) for each in _call("devices"))


def usable_bytes(memory_gib: float) -> int:
    return int(_call("usable_bytes", memory_gib=memory_gib))


def schedule_names() -> list[str]:
    return list(_call("schedule_names"))


@functools.lru_cache(maxsize=4096)
def sharded_dimension(shape: tuple[int, ...], shards: int) -> int | None:
    """Along which the executor cuts a parameter under ZeRO."""
    dimension: int | None = _call("sharded_dimension", shape=shape, shards=shards)
    return dimension
