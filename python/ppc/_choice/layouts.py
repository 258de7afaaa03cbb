"""The layouts that some settings leave open, all of which train the same job."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ppc._base.errors import bad_input
from ppc._base.expressions import evaluate
from ppc._model.model import Model
from ppc._model.settings import left_open, with_cluster


class Layout(NamedTuple):
    """Of two that are equally fast, the lesser is the simpler."""

    tensor: int
    expert: int
    zero: int
    pipeline: int
    accumulation: int
    micro: int
    data: int


@dataclass(frozen=True)
class Request:
    fixed: dict[str, Any]  # with the cluster, the hardware and the global batch
    open: frozenset[str]
    # Why the result would depend on the size of a microbatch, and on the number of replicas.
    mixes_rows: str = ""
    needs_one_replica: str = ""

    @classmethod
    def of(cls, given: dict[str, Any], example_rows: int) -> "Request":
        names = frozenset(left_open(given))
        fixed = {name: each for name, each in given.items() if name not in names}
        cluster = with_cluster(fixed)
        fixed |= {name: cluster[name] for name in ("nodes", "devices_per_node")}
        request = cls(fixed, names)
        request = replace(request, fixed=fixed | request._batch(example_rows))
        request._refuse_dropping()
        if request.chooses_replicas and "samples" in fixed:
            # Padding would repeat as many samples as the replicas happen to need.
            request.fixed.setdefault("sharding", "exact")
        return request

    @property
    def world(self) -> int:
        return int(self.fixed["nodes"] * self.fixed["devices_per_node"])

    @property
    def chooses_replicas(self) -> bool:
        cuts_replica = bool(self.open & {"pipeline", "tensor"})
        return cuts_replica and "data" not in self.fixed and self.world > 1

    @property
    def chooses_micro(self) -> bool:
        by_accumulation = "accumulation" not in self.fixed and self.open & {"micro", "accumulation"}
        return "micro" not in self.fixed and bool(by_accumulation or self.chooses_replicas)

    def for_model(self, model: Model) -> "Request":
        names = (each.name for each in model.layers if "train" in each.weights.batch_statistics)
        request = self
        if name := next(names, None):
            request = replace(request, mixes_rows=f"layer `{name}` has batch statistics")
        if model._respreading and model._respreading.uses_groups:
            request = replace(request, needs_one_replica="the layers use ppc's process groups")
        return request

    @property
    def restriction(self) -> str:
        """What the model or its loss keeps ppc from choosing, if anything."""
        if self.mixes_rows and self.chooses_micro:
            return f"the batch is cut no further than the settings say, since {self.mixes_rows}"
        if self.needs_one_replica and self.chooses_replicas:
            return f"there is one replica, since {self.needs_one_replica}"
        return ""

    def settings(self, layout: Layout) -> dict[str, Any]:
        given = self.fixed | layout._asdict()
        if "zero" in self.open and not layout.zero:
            given.pop("shard", None)
        return with_cluster(given)

    def layouts(self, model: Model) -> Iterator[Layout]:
        """Some may still fail to compile, or to be cut."""
        may_be_cut = bool(model._respreading and model._respreading.capture)
        # Across nodes, a layer would wait for the network several times in each pass.
        tensors = self._values("tensor", self.fixed["devices_per_node"] if may_be_cut else 1)
        for tensor, pipeline in itertools.product(tensors, self._values("pipeline", self.world)):
            data, rest = divmod(self.world, tensor * pipeline)
            if rest or data != self.fixed.get("data", data) or pipeline > len(model.layers):
                continue
            if data > 1 and self.chooses_replicas and self.restriction:
                continue
            experts = [x for x in self._values("expert", data if may_be_cut else 1) if not data % x]
            stages = range(4 if data > 1 else 1)
            zeros = stages if "zero" in self.open else [self.fixed.get("zero", 0)]
            for expert, zero, sizes in itertools.product(experts, zeros, self._cuts(model, data)):
                yield Layout(tensor, expert, zero, pipeline, *sizes, data)

    def _values(self, name: str, multiple: int) -> list[int]:
        return _divisors(multiple) if name in self.open else [self.fixed.get(name, 1)]

    def _cuts(self, model: Model, data: int) -> list[tuple[int, int]]:
        """Each is an accumulation and a microbatch's size."""
        share, rest = divmod(self.fixed["global_batch"], data)
        cuts = [(each, share // each) for each in _divisors(share) if not rest]
        cuts = [x for x in cuts if x[0] == self.fixed.get("accumulation", x[0])]
        if "micro" in self.fixed:
            return [each for each in cuts if each[1] == self.fixed["micro"]]
        if self.mixes_rows or not self.open & {"micro", "accumulation"}:
            return cuts[:1]
        # With none that the layers take, the verifier says why.
        return [each for each in cuts if _takes(model, each[1])] or cuts

    def _batch(self, example_rows: int) -> dict[str, int]:
        """Whatever is chosen, a step has the same rows."""
        fixed = self.fixed
        if "global_batch" in fixed:
            return {}
        replica = fixed.get("pipeline", 1) * fixed.get("tensor", 1)
        data = 1 if self.chooses_replicas else fixed.get("data", max(1, self.world // replica))
        if "accumulation" in fixed and (self.chooses_replicas or "micro" in self.open):
            names = " and ".join(sorted(self.open & {"pipeline", "tensor", "micro"}))
            raise bad_input(
                f"the rows of a step would depend on what is chosen for {names}",
                "give global_batch=, a step's rows over all replicas, in place of accumulation",
            )
        # The example counts as one step.
        micro = fixed.get("micro") or -(-example_rows // fixed.get("accumulation", example_rows))
        rows = micro * fixed.get("accumulation", -(-example_rows // micro))
        cut = {} if self.open & {"micro", "accumulation"} else {"micro": micro}
        return {"global_batch": rows * data, **cut}

    def _refuse_dropping(self) -> None:
        for prefix in ("", "eval_"):
            varies = self.chooses_replicas or (
                self.chooses_micro and f"{prefix}micro" not in self.fixed
            )
            samples = self.fixed.get(f"{prefix}samples")
            step = self.fixed["global_batch"] * (self.fixed.get("eval_micro", 1) if prefix else 1)
            may_drop = not samples or samples % step
            if varies and may_drop and self.fixed.get(f"{prefix}last_batch") == "drop":
                raise bad_input(
                    f'with {prefix}last_batch="drop", the layout that is chosen would decide '
                    "which samples are dropped",
                    f'use "keep" or "pad"; or cut the dataset to a multiple of {step}, and give '
                    f"its size as {prefix}samples=",
                )


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if not number % each]
    return sorted({*small, *(number // each for each in small)})


def _takes(model: Model, rows: int) -> bool:
    point = model._point(rows)
    return all(
        rows <= (each.row_limit or rows) and evaluate(each.accepts, point) for each in model.layers
    )
