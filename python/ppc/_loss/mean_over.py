"""What the trainer says that its loss averages over, held against what the loss really does."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from ppc._base.errors import Error, bad_input
from ppc._base.executor import load_executor
from ppc._base.values import TENSOR, Layout

MeanOver: TypeAlias = Literal["rows", "tokens"] | Callable[[Any], Any]

_IGNORED = -100  # as in PyTorch's losses
_TOLERANCE = 1e-2  # A loss may add a small number to its count, or round it to 16 bits.


class StatedMean:
    def __init__(self, mean_over: MeanOver | None, ignore_index: int | None, y: Layout) -> None:
        if not callable(mean_over) and mean_over not in (None, "rows", "tokens"):
            raise bad_input(
                f"mean_over is {mean_over!r}",
                'leave it out, or give "rows", "tokens" or a function',
            )
        if mean_over == "tokens" and y != TENSOR:
            raise bad_input(
                'mean_over="tokens" counts the labels in y, which is not one tensor here',
                "leave mean_over out, or give a function that takes y and returns the count",
            )
        self.mean_over = mean_over
        # With no ignore_index, "tokens" leaves it to the loss which labels count.
        self.means_any_labels = mean_over == "tokens" and ignore_index is None
        self._ignore_index = _IGNORED if ignore_index is None else ignore_index
        self._open: tuple[float, float, float] | None = None  # total, weight so far, and unit

    @property
    def reads_target(self) -> bool:
        return self.mean_over not in (None, "rows")

    def weight(self, target: Any, rows: int) -> float:
        if callable(self.mean_over):
            weight = float(self.mean_over(target))
        elif self.reads_target:
            weight = load_executor().count_tokens(target, self._ignore_index)
        else:
            weight = float(rows)
        if not 0 <= weight < math.inf:
            raise bad_input(f"mean_over gives {weight}", "return a count, finite and not negative")
        return weight

    def contradiction(self, evidence: str) -> Error:
        stated = "the function in mean_over" if callable(self.mean_over) else None
        return bad_input(
            f"{stated or f'mean_over={self.mean_over!r}'} contradicts loss_fn: {evidence}",
            "leave mean_over out, and ppc works out from loss_fn what it divides by; with "
            "total_weight, give a function of y that counts just that",
        )

    def check(
        self, weights: Sequence[float], divisors: Sequence[Sequence[float]], every: bool
    ) -> None:
        """`divisors` has, for each term of the loss, what it divides by in each microbatch."""
        faults = [each for each in divisors if not _in_proportion(weights, each)]
        if not faults or (len(faults) < len(divisors) and not every):
            return
        if self.mean_over is None:
            raise _needs_unit()
        raise self.contradiction(
            f"it weighs the microbatches {_listed(weights)}, but the loss divides by "
            f"{_listed(faults[0])}"
        )

    def share_of_call(self, total: float, weight: float, divisor: float) -> float:
        """For calls that add up to one mean. `weight` and `divisor` are this call's."""
        if not weight * (1 - 1e-5) <= total < math.inf:
            raise bad_input(
                f"total_weight is {total}, but this call alone weighs {weight:g}",
                "give the sum over all replicas and all calls, in the unit of mean_over",
            )
        if weight == 0 or not divisor > 0:
            return weight / total if total else 0
        unit, so_far = divisor / weight, 0.0
        if self.mean_over is None and not _is_close(unit, 1) and total >= divisor * (1 - 1e-5):
            raise _needs_unit()
        if self._open and self._open[0] == total:
            so_far, earlier = self._open[1:]
            if not math.isclose(unit, earlier, rel_tol=1e-4):
                if self.mean_over is None:
                    raise _needs_unit()
                raise self.contradiction(
                    f"for each of its units, the loss divides by {unit:g} in this call, and by "
                    f"{earlier:g} in the one before"
                )
        is_last = so_far + weight >= total * (1 - 1e-5)
        self._open = None if is_last else (total, so_far + weight, unit)
        return weight / total


def _needs_unit() -> Error:
    return bad_input(
        "total_weight is given, but loss_fn is no plain mean over rows, so its unit is not known",
        'pass Pipeline mean_over="tokens", "rows" or a function of y, and count total_weight so',
    )


def _is_close(x: float, y: float) -> bool:
    return math.isclose(x, y, rel_tol=_TOLERANCE)


def _in_proportion(weights: Sequence[float], divisors: Sequence[float]) -> bool:
    """A loss may well keep its divisor from zero, so a weight of zero says little."""
    ratios = [d / w for w, d in zip(weights, divisors, strict=True) if w > 0]
    hidden = any(w == 0 and d > 1 for w, d in zip(weights, divisors, strict=True))
    return not hidden and all(_is_close(each, ratios[0]) for each in ratios)


def _listed(numbers: Sequence[float]) -> str:
    return ", ".join(f"{each:g}" for each in numbers[:8]) + (", ..." if len(numbers) > 8 else "")
