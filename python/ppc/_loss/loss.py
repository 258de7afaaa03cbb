"""Runs `loss_fn` on microbatches so that they add up to its value and gradient on the whole batch.

The executor weighs microbatches by their rows. For any other loss, each term of a microbatch is
multiplied by its scale in the whole batch over its scale in the microbatch, and by the inverse of
that weight. The scales follow from counts, which the replicas add up before the step.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import torch

from ppc._base.errors import bad_input
from ppc._base.executor import load_executor
from ppc._base.expressions import ROWS, Point
from ppc._base.layers import split_metrics
from ppc._loss import refusals
from ppc._loss.calls import Calls, call_loss, constants_agree, scaled, tensors_passed
from ppc._loss.fakes import Setting
from ppc._loss.forms import PER_ROW, Scale
from ppc._loss.graph import Source
from ppc._loss.mean_over import StatedMean
from ppc._loss.own_losses import read_any_recipe
from ppc._loss.recipe import Branch, Recipe, Result, read_recipe
from ppc._loss.runs import lineage_of
from ppc._loss.scales import Adjusted, Counts, Scales, is_usable
from ppc._loss.sums import Sums

if TYPE_CHECKING:
    from ppc._native import Microbatch

_ANOTHER_BRANCH = "takes another branch for a microbatch than for the whole batch"
_MOST_RECIPES = 8  # for a loss that changes back and forth, as between training and evaluation
_MANY = 4096.0  # stands for the counts of an evaluation pass, which are known only at its end


@dataclass(frozen=True)
class _Counted:
    counts: Counts
    stated: float
    dims: Point = field(default_factory=dict)


class Loss:
    """Every rank has one, to read a step's result. Only that of the last stage runs `loss_fn`."""

    def __init__(self, setting: Setting, stated: StatedMean) -> None:
        self._recipe = recipe = read_any_recipe(setting)
        self._setting = replace(setting, layers=setting.layers[-1:], unpack=setting.unpack[-1:])
        self._stated, self._dtype = stated, setting.loss_dtype
        self._scales = Scales(recipe)
        self._recipes = deque([recipe], _MOST_RECIPES)
        self._is_trusted = recipe.obstacle is not None and stated.mean_over is not None
        self._check_settings()
        by_rows = [(x.results[0].scales, x.conditions) for x in recipe.branches] == [
            ((PER_ROW,), ())
        ]
        by_rows = (by_rows or self._is_trusted) and not stated.reads_target
        self._is_plain = by_rows and recipe.metrics is None
        self._sums = Sums(recipe, self._scales, setting.device)
        self.count_size = 0 if self._is_plain else len(self._scales.counts) + 2
        self.metric_size = 0 if self._is_plain else self._sums.size

        self._microbatches: list[_Counted] = []
        self._data: list[tuple[dict[str, torch.Tensor], Point]] = []
        self._totals = _Counted((), 0)
        self._total_weight: float | None = None
        self._share = 1.0  # of this call in total_weight
        self._branch = 0
        self._is_listed = self._is_training = False
        self._checked: list[Point] = []  # the sizes at which this step's calls were checked

    def _check_settings(self) -> None:
        obstacle = self._recipe.obstacle
        if obstacle and obstacle.is_doubt and self._stated.mean_over is None:
            raise refusals.unreadable(obstacle)
        if self._is_sum and self._stated.mean_over is not None:
            raise self._stated.contradiction("it is a sum, and no mean")

    @property
    def _is_sum(self) -> bool:
        doubt = self._recipe.obstacle and self._recipe.obstacle.is_doubt
        return not doubt and all(each.results[0].scales == ((),) for each in self._recipe.branches)

    def leave_to_last_stage(self) -> None:
        """This rank must not keep another's layer alive."""
        self._setting = replace(self._setting, layers=())

    @property
    def looks_into_layers(self) -> bool:
        return self._recipe.outputs is None and bool(self._recipe.lineages)

    def check_cut(self, rows: int, training: bool) -> None:
        micro = self._setting.micro if training else self._setting.eval_micro
        obstacle = self._recipe.obstacle
        if obstacle and rows > micro:
            how = f"a batch of {rows} rows cannot be cut into microbatches of {micro}"
            raise refusals.uncut(obstacle, how)
        if obstacle and rows and self._setting.replicas > 1:
            raise refusals.uncut(obstacle, "a batch cannot be spread over replicas")

    def check_parts(self, parts: int) -> None:
        """Of one step or pass, as the trainer made them."""
        if self._recipe.given_divisor and max(parts, self._setting.replicas) > 1:
            raise refusals.given_divisor(self._recipe.given_divisor)

    def begin_step(
        self, microbatches: Sequence[Microbatch], is_listed: bool, total_weight: float | None
    ) -> tuple[float | None, list[float]]:
        """Gives the total weight for the executor, and the counts for it to add up."""
        self._begin(microbatches, is_listed, training=True)
        if self._is_plain:
            return total_weight, []
        if total_weight is not None and self._is_sum:
            raise bad_input("total_weight is given, but loss_fn is a sum", "leave total_weight out")
        self._total_weight = total_weight
        columns = zip(*((*each.counts, each.stated) for each in self._microbatches), strict=True)
        counts = list(map(math.fsum, columns)) or [0.0] * (self.count_size - 1)
        return None, [*counts, counts[0] * (total_weight or 0)]

    def take_totals(self, totals: list[float]) -> None:
        if self._is_plain or not self._microbatches:
            return
        *counts, stated, total_weights = totals
        self._totals = _Counted(tuple(counts), stated)
        if not math.isclose(total_weights, totals[0] * (self._total_weight or 0)):
            raise bad_input("the replicas differ in total_weight", "give all of them the same")
        branch = self._scales.branch_of(self._totals.counts)
        if branch is None and self._recipe.unread:
            raise refusals.unread_branch(self._recipe.unread)
        if branch is None:
            raise refusals.branches("raises an error for a batch like this one")
        self._branch = branch

    def begin_evaluation(self, microbatches: Sequence[Microbatch], is_listed: bool) -> None:
        self._begin(microbatches, is_listed, training=False)
        self._total_weight = None
        self._totals = _Counted((_MANY,) * len(self._scales.counts), _MANY)
        self._branch = self._usual_branch()

    def _usual_branch(self) -> int:
        return self._scales.branch_of((_MANY,) * len(self._scales.counts)) or 0

    def _begin(self, microbatches: Sequence[Microbatch], is_listed: bool, training: bool) -> None:
        self._is_listed, self._is_training, self._checked = is_listed, training, []
        self._share = 1.0
        if self._is_plain or not self._setting.layers:
            return
        real = [self._real_part(each) for each in microbatches]
        found = iter(self._scales.count([each for each in real if each[1]["b"]]))
        size, y = len(self._scales.counts), self._setting.y
        self._microbatches, self._data = [], real if self._recipe.passed else []
        for fields, point in real:
            values = next(found) if point["b"] else (0.0,) * size
            reads = self._stated.reads_target and point["b"]
            target = y.layout.build(fields[each.name] for each in y.types) if reads else None
            stated = self._stated.weight(target, point["b"]) if point["b"] else 0
            dims = {name: value for name, value in point.items() if name != "b"}
            self._microbatches.append(_Counted(values, stated, dims))
            self._sums.add_counts(values, stated)

    def _real_part(self, microbatch: Microbatch) -> tuple[dict[str, torch.Tensor], Point]:
        """Its fields without the padding, and its sizes."""
        fields = microbatch.fields()
        point: dict[str, Any] = {}
        ragged: dict[str, int] = {}
        for each in (*self._setting.x.types, *self._setting.y.types):
            if (tensor := fields.get(each.name)) is None:
                continue
            if microbatch.padding_rows and each.sizes[:1] == (ROWS,):
                rows = len(tensor)
                real_rows = rows - microbatch.padding_rows
                tensor = load_executor().without_padding([tensor], rows, real_rows)[0]
                fields[each.name] = tensor
            pairs = zip(each.sizes, tensor.shape, strict=False)
            point |= {size.name: value for size, value in pairs if size.is_Symbol}
            if each.sizes and tensor.dim() and (per_row := each.sizes[0] / ROWS).is_Symbol:
                ragged[per_row.name] = len(tensor)
        # The setting has a ragged axis as `b` times a size per row, which need not be whole.
        point |= {name: Fraction(size, point.get("b") or 1) for name, size in ragged.items()}
        targets = (each.name for each in self._setting.y.types if self._stated.reads_target)
        if not (
            fields.keys() >= {*self._scales.fields, *targets}
            and point.keys() >= self._scales.symbols
        ):
            raise refusals.lacks_data()
        return fields, point

    def __call__(self, output: Any, target: Any, index: int, replay: bool) -> Any:
        loss_fn = self._setting.layers[-1].loss_fn
        assert loss_fn
        if self._is_plain:
            if self._is_checked({}):
                return _with_sides(loss_fn(output, target))
            return _with_sides(self._call(output, target, None, {})[0])
        if index >= len(self._microbatches):
            raise refusals.lacks_data()
        if self._data and not self._scales.are_as_counted(
            tensors_passed(output), *self._data[index]
        ):
            raise refusals.changed_mask()
        counted = self._microbatches[index]
        adjusted = self._scales.adjust(self._branch, counted.counts, self._totals.counts)
        if self._is_nothing(counted, adjusted):
            return torch.zeros((), dtype=self._dtype, device=self._setting.device)
        is_first = not self._checked
        result, calls = self._call(output, target, adjusted, counted.dims)
        if is_first and not self._is_trusted:
            self._check_stated()
        if is_first and self._total_weight is not None:
            self._share = self._share_of_call(self._total_weight)
        return self._weighed(result, calls, counted, adjusted, replay)

    def of_filler(self, output: Any, target: Any) -> Any:
        """It enters no sum, and its backward pass starts from zero."""
        loss_fn = self._setting.layers[-1].loss_fn
        assert loss_fn
        return _with_sides(split_metrics(loss_fn(output, target))[0])

    def _is_nothing(self, counted: _Counted, adjusted: Adjusted) -> bool:
        if self._recipe.metrics is not None:
            return False
        if self._is_trusted:
            return counted.stated == 0
        return all(map(adjusted.is_empty, self._current.results[0].scales))

    @property
    def _current(self) -> Branch:
        return self._recipe.branches[self._branch]

    def _results(self, adjusted: Adjusted) -> tuple[Result, ...]:
        loss, *metrics = self._current.results
        return adjusted.shorter or loss, *metrics

    def _is_checked(self, dims: Point) -> bool:
        return dims in self._checked and not self._recipe.unread

    def _call(
        self, output: Any, target: Any, adjusted: Adjusted | None, dims: Point
    ) -> tuple[Any, Calls]:
        loss_fn = self._setting.layers[-1].loss_fn
        assert loss_fn
        tails = (each.tail for each in self._results(adjusted) if each.tail) if adjusted else ()
        keep = {key for tail in tails for key in tail.calls}
        calls = Calls(keep, self._recipe.constants, adjusted.replace if adjusted else None)
        steers = bool(keep or (adjusted and adjusted.replace))
        if self._is_checked(dims) and not steers:
            return loss_fn(output, target), calls
        result = call_loss(loss_fn, output, target, calls)
        if not self._is_checked(dims):
            self._checked.append(dims)
            before = self._recipe
            is_whole = adjusted is None or (adjusted.follows and not adjusted.shorter)
            self._check_real_run(result, calls, dims, is_whole)
            if self._recipe is not before and steers and not self._steers_like(before):
                raise refusals.changed()
        return result, calls

    def _steers_like(self, other: Recipe) -> bool:
        """Whether the call that was just made suits the recipe that was just read."""
        return all(
            [each.tail for each in own.results] == [each.tail for each in theirs.results]
            and own.calls_of_counts == theirs.calls_of_counts
            for own, theirs in zip(self._recipe.branches, other.branches, strict=True)
        )

    def _check_real_run(self, result: Any, calls: Calls, dims: Point, follows: bool) -> None:
        """Once in each step, since the loss may change as training goes on."""
        if self._is_trusted and self._recipe.metrics is None and isinstance(result, torch.Tensor):
            return
        if self._recipe.obstacle and not self._recipe.lineages:
            raise refusals.unreadable_metrics(self._recipe.obstacle)
        lineage = lineage_of(result, calls)

        def fits(recipe: Recipe) -> bool:
            agree = constants_agree(recipe.constants, calls.constants, dims)
            return agree and lineage in recipe.lineages

        found = next(filter(fits, self._recipes), None)
        if found is None and self._recipe.outputs:
            whole = {name: each for name, each in dims.items() if isinstance(each, int)}
            setting = replace(self._setting, dims={**self._setting.dims, **whole})
            again = read_recipe(setting, self._recipe.outputs)
            if fits(again) and again.outline == self._recipe.outline:
                self._recipes.append(found := again)
        if found and (not follows or self._scales.uses_own_tensors(self._branch, calls.outside)):
            self._recipe = found
        elif self._is_listed and self._stated.mean_over and isinstance(result, torch.Tensor):
            self._is_trusted = True
        elif self._recipe.unread:
            raise refusals.unread_branch(self._recipe.unread)
        else:
            raise refusals.changed()

    def _divisors(self, counts: Counts) -> list[float]:
        derived = self._scales.derive(self._branch, counts)
        result = self._current.results[0]
        scales = map(derived.of, result.scales[1:] if result.tail else result.scales)
        return [1 / each if is_usable(each) else 0 for each in scales]

    def _check_stated(self) -> None:
        exact = self._total_weight is not None
        if not exact and (self._stated.mean_over is None or self._counts_labels()):
            return
        by_microbatch = [self._divisors(each.counts) for each in self._microbatches]
        weights = [each.stated for each in self._microbatches]
        self._stated.check(weights, list(zip(*by_microbatch, strict=True)), every=exact)

    def _counts_labels(self) -> bool:
        return self._stated.means_any_labels and any(
            each.operation is not Source.SIZE and not each.dtype.is_floating_point
            for each in self._current.counts
        )

    def _share_of_call(self, total_weight: float) -> float:
        divisor = 0 if self._is_trusted else max(self._divisors(self._totals.counts))
        return self._stated.share_of_call(total_weight, self._totals.stated, divisor)

    def _weighed(
        self, returned: Any, calls: Calls, counted: _Counted, adjusted: Adjusted, replay: bool
    ) -> Any:
        loss, metrics = split_metrics(returned)
        loss = _with_sides(loss)
        if _names(returned) != self._recipe.metrics:
            raise refusals.changed()
        if not isinstance(loss, torch.Tensor) or loss.dim():
            return loss  # The executor has the words for it.
        results = self._results(adjusted)
        if not adjusted.follows and any(each.tail for each in results):
            raise refusals.branches(_ANOTHER_BRANCH)
        for at, (result, value) in enumerate(zip(results, (loss, *metrics.values()), strict=True)):
            if replay:
                break
            if at == 0 and self._is_trusted:
                self._sums.add_trusted(loss, counted.stated, self._share)
            elif result.counted is None:
                terms, share = _terms(result, value, calls), self._share if at == 0 else 1
                places = result.containers_in(self._current.results[at])
                for place, term, scale in zip(places, terms, result.scales, strict=True):
                    self._sums.add(at, place, term, share * self._inverse(term, scale, adjusted))
        if not self._is_training:
            return loss
        # The executor multiplies by the microbatch's share of the rows.
        by_rows = counted.counts[0] / self._totals.counts[0]
        if self._is_trusted:
            return scaled(loss, self._share * counted.stated / (self._totals.stated or 1) / by_rows)
        whole = self._scales.derive(self._branch, self._totals.counts)
        ratios = (_ratio(whole.of(each), adjusted, each) for each in results[0].scales)
        factors = [each / by_rows for each in ratios]
        if results[0].tail:
            return scaled(results[0].tail.run(calls.kept, factors), self._share)
        return scaled(loss, self._share * factors[0])

    def _inverse(self, term: torch.Tensor, scale: Scale, adjusted: Adjusted) -> float:
        """What turns a term back into its sum."""
        own = adjusted.seen.of(scale)
        if adjusted.is_empty(scale):
            return 0
        if adjusted.follows and is_usable(own):
            return 1 / own
        if not is_usable(self._scales.derive(self._branch, self._totals.counts).of(scale)):
            return 0
        # Rare enough to wait for the device: the term was 0 / 0, or the loss put zero for that.
        if math.isnan(own) and not term.nan_to_num(0, 1, 1).any():
            return 0
        if not adjusted.follows:
            raise refusals.branches(_ANOTHER_BRANCH)
        raise bad_input(
            "loss_fn divides or multiplies by a count that is zero in one microbatch",
            "count with `mask.sum()`, and keep that from zero with `.clamp(min=1)`",
        )

    def terms(self) -> torch.Tensor | None:
        """For the executor to add up over all ranks."""
        return None if self._is_plain else self._sums.take()

    def read(self, loss: float, sums: Sequence[float], training: bool) -> Any:
        """What `loss_fn` would return for the whole batch, on the host."""
        if self._is_plain:
            return self.scalar(loss)
        totals = self._sums.counts_in(sums)
        branch = self._scales.branch_of(totals)
        if not training:
            self._check_pass(totals, branch)
            branch = self._usual_branch()
        loss, metrics = self._sums.read(sums, branch or 0)
        if self._recipe.metrics is None:
            return self.scalar(loss)
        return self.scalar(loss), dict(zip(self._recipe.metrics, metrics, strict=True))

    def _check_pass(self, totals: Counts, taken: int | None) -> None:
        """A pass runs the usual branch. Another one must differ only by terms that stayed empty."""
        index, branches = self._usual_branch(), self._recipe.branches
        derived, usual = self._scales.derive(index, totals), branches[index]
        if taken is not None and branches[taken].keys == usual.keys:
            return
        if not any(is_usable(derived.of(each)) for each in usual.results[0].scales):
            return
        left = [key for key, scale in usual.added if not scale or is_usable(derived.of(scale))]
        if taken is None or left != [key for key, _ in branches[taken].added]:
            raise refusals.branches("takes an unusual branch for this evaluation pass")

    def scalar(self, value: float) -> torch.Tensor:
        """On the host, where the executor has already brought it."""
        return torch.tensor(
            value, dtype=torch.promote_types(self._dtype, torch.float32), device="cpu"
        )


def _with_sides(loss: Any) -> Any:
    return getattr(loss, "with_sides", loss)


def _ratio(whole: float, adjusted: Adjusted, scale: Scale) -> float:
    own = adjusted.seen.of(scale)
    counts = is_usable(whole) and is_usable(own) and not adjusted.is_empty(scale)
    return whole / own if counts else 0


def _terms(result: Result, value: Any, calls: Calls) -> list[torch.Tensor]:
    """The tail is linear, so a run with one term left in shows that term's part."""
    if result.tail is None:
        is_tensor = isinstance(value, torch.Tensor)
        return [value.detach() if is_tensor else torch.tensor(value, dtype=torch.float64)]
    if not calls.kept.keys() >= result.tail.calls.keys():
        raise refusals.changed()
    indices = range(len(result.scales))
    with torch.no_grad():
        constant, *parts = (
            result.tail.run(calls.kept, [float(each == kept) for each in indices]).double()
            for kept in indices
        )
    return [constant, *(each - constant for each in parts)]


def _names(returned: Any) -> tuple[Any, ...] | None:
    loss, metrics = split_metrics(returned)
    return None if loss is returned else tuple(metrics)
