"""Adds up the terms of a loss and its metrics over microbatches, in one vector for all ranks."""

import math
from collections.abc import Sequence

import torch

from ppc._loss.recipe import Recipe, Result
from ppc._loss.scales import Counts, Derived, Scales, is_usable


class Sums:
    """The vector has the counts, the stated weight, the sum by that weight, and each term's sum."""

    def __init__(self, recipe: Recipe, scales: Scales, device: torch.device) -> None:
        self._recipe, self._scales, self._device = recipe, scales, device
        self._trusted = len(scales.counts) + 1
        self._starts = [self._trusted + 1]  # of each result
        for results in zip(*(each.results for each in recipe.branches), strict=True):
            room = max(len(each.scales) * math.prod(each.shape) for each in results)
            self._starts.append(self._starts[-1] + room)
        self.size = self._starts[-1]
        self._counts = [0.0] * self._trusted
        self._sums: torch.Tensor | None = None

    def add_counts(self, counts: Counts, stated: float) -> None:
        self._counts = [x + y for x, y in zip(self._counts, (*counts, stated), strict=True)]

    def add_trusted(self, loss: torch.Tensor, weight: float, share: float) -> None:
        self._add(self._trusted, loss.detach(), weight * share)

    def add(self, result: int, place: int, term: torch.Tensor, factor: float) -> None:
        self._add(self._starts[result] + place * term.numel(), term, factor)

    def _add(self, start: int, term: torch.Tensor, factor: float) -> None:
        if self._sums is None:
            self._sums = torch.zeros(self.size, dtype=torch.float64, device=self._device)
        if factor:  # One number on the host can be added to a device's without a copy.
            flat = term.reshape(()) if term.numel() == 1 else term.flatten().to(self._device)
            self._sums[start : start + term.numel()].add_(flat, alpha=factor)

    def take(self) -> torch.Tensor:
        padding = [0.0] * (self.size - self._trusted)
        counts = torch.tensor(self._counts + padding, dtype=torch.float64, device="cpu")
        vector = counts.to(self._device, non_blocking=True)
        sums, self._sums, self._counts = self._sums, None, [0.0] * self._trusted
        return vector if sums is None else vector + sums

    def counts_in(self, vector: Sequence[float]) -> Counts:
        return tuple(vector[: self._trusted - 1])

    def read(self, vector: Sequence[float], branch: int) -> tuple[float, list[torch.Tensor]]:
        """The loss and the metrics."""
        derived = self._scales.derive(branch, self.counts_in(vector))
        results = self._recipe.branches[branch].results
        sums = torch.tensor(vector, dtype=torch.float64, device="cpu")
        values = [
            _value(result, sums[start:], derived, is_loss=index == 0)
            for index, (result, start) in enumerate(zip(results, self._starts, strict=False))
        ]
        loss = float(values[0]) + vector[self._trusted] / (vector[self._trusted - 1] or 1)
        return loss, list(map(_in_own_dtype, results[1:], values[1:]))


def _value(result: Result, sums: torch.Tensor, derived: Derived, is_loss: bool) -> torch.Tensor:
    """A mean over nothing adds nothing to the loss, and leaves a metric undefined."""
    if result.counted:
        return sums.new_full(result.shape, derived[result.counted])
    scales = [derived.of(each) for each in result.scales]
    scales = [each if is_usable(each) or not is_loss else 0 for each in scales]
    terms = sums[: len(scales) * math.prod(result.shape)].view(len(scales), -1)
    return (sums.new_tensor(scales) @ terms).view(result.shape)


def _in_own_dtype(result: Result, value: torch.Tensor) -> torch.Tensor:
    if result.dtype.is_floating_point:
        return value.to(torch.promote_types(result.dtype, torch.float32))
    is_whole = result.counted is not None or result.scales == ((),)
    return value.round().to(result.dtype) if is_whole else value.float()
