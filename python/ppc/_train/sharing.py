"""Where ppc chose the number of replicas, a trainer may not know that it has any.

So a batch that all replicas pass alike is one batch, of which each takes its share.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch

from ppc._base.errors import bad_input
from ppc._cluster import dry_run
from ppc._cluster.team import as_bytes
from ppc._model.plan import Plan
from ppc._train.declared import DeclaredFields

if TYPE_CHECKING:
    from ppc import _native

T = TypeVar("T")
Microbatches = Sequence["_native.Microbatch"]
Prepared = tuple[list["_native.Microbatch"], bool]  # a batch, and whether it came as a list


class Sharing:
    """Every rank takes part in each comparison, since some may pass None and have no loader."""

    def __init__(self, plan: Plan, executor: _native.Executor, device: torch.device) -> None:
        self._plan, self._executor, self._device = plan, executor, device
        self._stage, self._replica = executor.position()
        self._declared = DeclaredFields(plan._proof.job)
        self._everyone = executor.between_steps(range(plan.world_size), True)
        self._had_shares = False  # in the last step, so that equal shares now are chance
        self._has_loaded = False  # a batch for training, since the last step
        self._evaluating = 0  # loaders that are in a pass
        self._pass: int | None = None  # the digest of an evaluation on whole batches

    def follow(self, batches: Iterator[T], training: bool) -> Iterator[T]:
        """A pass of `pipe.loader`, whose batches are shares however alike they are."""
        self._evaluating += not training
        try:
            for batch in batches:
                self._has_loaded |= training
                yield batch
        finally:
            self._evaluating -= not training

    def for_training(self, given: Microbatches, is_listed: bool) -> list[_native.Microbatch]:
        are_shares, self._has_loaded = self._had_shares or self._has_loaded, False
        is_whole = self._is_whole(given, are_shares and len(given) <= self._plan.accumulation)
        self._had_shares = not is_whole
        own = self._share(given, is_listed, training=True) if is_whole else list(given)
        if len(own) > (plan := self._plan).accumulation:
            share = plan.micro * plan.accumulation
            raise bad_input(
                f"the step was given {len(given)} microbatches of up to {plan.micro} rows, but "
                f"each of the {plan.data} replicas that ppc chose takes {plan.accumulation}",
                f"use pipe.loader; or pass the same batch of up to {share * plan.data} rows on "
                f"every rank; or pass {share} rows that are chosen by pipe.data_rank",
            )
        return own

    def for_evaluation(self, batches: Iterator[Prepared], are_shares: bool) -> Iterator[Prepared]:
        """The first batch decides, since the replicas need not keep in step during a pass."""
        first = next(batches, None)
        given = first[0] if first else []
        is_whole = self._is_whole(given, are_shares or self._evaluating > 0)
        self._pass = 0 if is_whole else None
        for microbatches, is_listed in itertools.chain([first] if first else [], batches):
            if self._pass is not None:
                self._pass = _digest(microbatches, self._pass)
            own = self._share(microbatches, is_listed, training=False) if is_whole else microbatches
            yield own, is_listed

    def check_pass(self) -> None:
        if self._pass is not None and not self._compare(self._pass, 0, False)[0]:
            raise bad_input(
                "the replicas' first batch was the same, but not all of the later ones",
                "pass every rank the same batches, or use pipe.loader(dataset, training=False)",
            )

    def _share(
        self, given: Microbatches, is_listed: bool, training: bool
    ) -> list[_native.Microbatch]:
        job, replica, replicas = self._plan._proof.job, self._replica, self._plan.data
        feed = job.train if training else job.eval
        rows = self._declared.rows_of(given[-1].fields()) if given else 0
        if is_listed or not rows or not feed or any(x <= rows <= y for x, y in feed.rows):
            return list(given[replica::replicas])
        # With `samples`, only the short microbatches are proved that even shares end in.
        last = (len(given) - 1) // replicas * replicas
        rest = self._declared.deal([each.fields() for each in given[last:]], replica, replicas)
        return [*given[replica:last:replicas], *self._executor.cut(rest, training)]

    def _is_whole(self, given: Microbatches, is_share: bool) -> bool:
        digest = 0 if is_share else _digest(given)
        are_alike, most, are_shares = self._compare(digest, len(given), is_share and bool(given))
        # A dry run has made-up numbers, so there a batch counts as whole only if it is no share.
        may_be_whole = most > self._plan.accumulation or not dry_run.is_running()
        return are_alike and may_be_whole and not are_shares

    def _compare(self, digest: int, microbatches: int, is_share: bool) -> tuple[bool, int, bool]:
        """Gives whether the replicas are alike, and the largest of the other two over all ranks.

        Stages may pass different fields, so each is compared apart.
        """
        extremes = torch.full((self._plan.pipeline + 1, 2), -(1 << 62), device="cpu")
        extremes[self._stage] = torch.tensor([digest, -digest], device="cpu")
        extremes[-1] = torch.tensor([microbatches, is_share], device="cpu")
        extremes = extremes.to(self._device)
        self._everyone.all_reduce(extremes.view(-1), True)
        *stages, (most, are_shares) = extremes.tolist()
        return all(largest == -negated for largest, negated in stages), most, bool(are_shares)


def _digest(microbatches: Microbatches, start: int = 0) -> int:
    for microbatch in microbatches:
        for name, tensor in sorted(microbatch.fields().items()):
            start = zlib.crc32(f"{name}{tuple(tensor.shape)}".encode(), start)
            if tensor.numel() and not (dry_run.is_running() and tensor.is_floating_point()):
                start = zlib.crc32(as_bytes(tensor).numpy(), start)
    return start
