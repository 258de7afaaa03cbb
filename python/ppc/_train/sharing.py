"""Where ppc chose the number of replicas, a trainer may not know that it has any.

So a batch that all replicas pass alike is one batch, of which each takes its share.
"""

import itertools
import zlib
from collections.abc import Iterator, Sequence

import torch

from ppc import _native
from ppc._base.errors import bad_input
from ppc._cluster import dry_run
from ppc._cluster.team import as_bytes
from ppc._model.plan import Plan

Microbatches = Sequence[_native.Microbatch]
Prepared = tuple[list[_native.Microbatch], bool]  # a batch, and whether it came as a list


class Sharing:
    def __init__(self, plan: Plan, executor: _native.Executor, device: torch.device) -> None:
        self._plan, self._device = plan, device
        self._stage, self._replica = executor.position()
        self._everyone = executor.between_steps(range(plan.world_size), True)
        # Once that is known, equal shares are chance.
        self.trains_on_shares = False
        self._pass: int | None = None  # the digest of an evaluation on whole batches

    def for_training(self, given: Microbatches) -> list[_native.Microbatch]:
        if not self.trains_on_shares and self._are_alike(_digest(given), len(given)):
            own = self._share(given)
        else:
            self.trains_on_shares, own = True, list(given)
        if len(own) > (plan := self._plan).accumulation:
            share = plan.micro * plan.accumulation
            raise bad_input(
                f"the step was given {len(given)} microbatches of up to {plan.micro} rows, but "
                f"each of the {plan.data} replicas that ppc chose takes {plan.accumulation}",
                f"use pipe.loader; or pass the same batch of up to {share * plan.data} rows on "
                f"every rank; or pass {share} rows that are chosen by pipe.data_rank",
            )
        return own

    def for_evaluation(self, batches: Iterator[Prepared]) -> Iterator[Prepared]:
        """The first batch decides, since the replicas need not keep in step during a pass."""
        first = next(batches, None)
        given = first[0] if first else []
        is_whole = self._are_alike(_digest(given), len(given))
        self._pass = 0 if is_whole else None
        for microbatches, is_listed in itertools.chain([first] if first else [], batches):
            if self._pass is not None:
                self._pass = _digest(microbatches, self._pass)
            yield self._share(microbatches) if is_whole else microbatches, is_listed

    def check_pass(self) -> None:
        if self._pass is not None and not self._are_alike(self._pass, self._plan.accumulation + 1):
            raise bad_input(
                "the replicas' first batch was the same, but not all of the later ones",
                "pass every rank the same batches, or use pipe.loader(dataset, training=False)",
            )

    def _share(self, given: Microbatches) -> list[_native.Microbatch]:
        return list(given[self._replica :: self._plan.data])

    def _are_alike(self, own: int, microbatches: int) -> bool:
        """All ranks make this call. Stages may pass different fields, so each is compared apart."""
        extremes = torch.full((self._plan.pipeline + 1, 2), -(1 << 62), device="cpu")
        extremes[self._stage] = torch.tensor([own, -own], device="cpu")
        extremes[-1] = microbatches
        extremes = extremes.to(self._device)
        self._everyone.all_reduce(extremes.view(-1), True)
        *stages, (most, _) = extremes.tolist()
        # A dry run has made-up numbers, so there a batch counts as whole only if it is no share.
        may_be_whole = most > self._plan.accumulation or not dry_run.is_running()
        return may_be_whole and all(largest == -negated for largest, negated in stages)


def _digest(microbatches: Microbatches, start: int = 0) -> int:
    for microbatch in microbatches:
        for name, tensor in sorted(microbatch.fields().items()):
            start = zlib.crc32(f"{name}{tuple(tensor.shape)}".encode(), start)
            if tensor.numel() and not (dry_run.is_running() and tensor.is_floating_point()):
                start = zlib.crc32(as_bytes(tensor).numpy(), start)
    return start
