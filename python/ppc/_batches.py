"""Turns what the trainer passes to a step into weighted microbatches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

from ppc import _native
from ppc._errors import bad_input, warn
from ppc._values import TENSOR, Layout, flatten

MeanOver: TypeAlias = Literal["rows", "tokens"] | Callable[[Any], Any]
Fields: TypeAlias = dict[str, torch.Tensor]


@dataclass
class Microbatch:
    fields: Fields
    padding_rows: int = 0
    weight: float | None = None  # None: its rows, or what another rank of the replica says


class Batcher:
    def __init__(self, x: Layout, y: Layout, mean_over: MeanOver, ignore_index: int) -> None:
        if not callable(mean_over) and mean_over not in ("rows", "tokens"):
            raise bad_input(
                f"mean_over is {mean_over!r}", 'give "rows", "tokens" or a function of y'
            )
        if mean_over == "tokens" and y != TENSOR:
            raise bad_input(
                'mean_over="tokens" counts the labels in y, which is not one tensor here',
                "give mean_over a function that takes y and returns the count",
            )
        self._layouts = {"x": x, "y": y}
        self._target_names = y.names("y")
        self._mean_over = mean_over
        self._ignore_index = ignore_index
        self._has_trained = False

    def is_listed(self, x: Any, y: Any) -> bool:
        """A list is one of microbatches, unless it is a batch of the example's own form."""
        root, value = ("y", y) if x is None else ("x", x)
        if not isinstance(value, list):
            return False
        layout = self._layouts[root]
        return not layout.is_sequence or flatten(value, root)[0].names(root) != layout.names(root)

    def prepare(
        self, executor: _native.Executor, x: Any, y: Any, training: bool
    ) -> list[Microbatch]:
        if self.is_listed(x, y):
            microbatches = [Microbatch(self._fields(*pair)) for pair in self._pairs(x, y)]
            for each in microbatches if executor.pads(training) else ():
                if len(parts := executor.cut(each.fields, training)) == 1:
                    each.fields, each.padding_rows = parts[0]
        else:
            batch = self._fields(x, y)
            parts = executor.cut(batch, training)
            if not parts and any(each.dim() and len(each) for each in batch.values()):
                warn('the batch is less than one microbatch, so last_batch="drop" left none of it')
            microbatches = [Microbatch(fields, padding) for fields, padding in parts]
        if self._mean_over != "rows":
            self._weigh(microbatches)
        if training and microbatches and not self._has_trained:
            self._has_trained = True
            self._check_first_step(microbatches)
        return microbatches

    def _check_first_step(self, microbatches: list[Microbatch]) -> None:
        """Only the first, since this waits for the device."""
        for name, tensor in microbatches[0].fields.items():
            if tensor.requires_grad:
                warn(f"`{name}` requires a gradient, but gets none; make its source a layer")
        labels = [each.fields["y"] for each in microbatches if "y" in each.fields]
        if self._mean_over == "rows" and any(
            each.dtype == torch.int64 and (each == self._ignore_index).any() for each in labels
        ):
            warn(
                f"y holds {self._ignore_index}, but the loss counts as a mean over rows; if "
                'loss_fn ignores those labels, pass Pipeline mean_over="tokens"'
            )

    def _pairs(self, x: Any, y: Any) -> list[tuple[Any, Any]]:
        if y is None and self._target_names and x and self._is_pair(x[0]):
            return [(each[0], each[1]) for each in x]
        xs, ys = ([None] * len(x or y or ()) if each is None else each for each in (x, y))
        if not isinstance(ys, list) or len(xs) != len(ys):
            raise bad_input(
                f"x is a list of {len(xs)} microbatches, but y is not",
                "pass two lists of one length, or one list of (x, y) pairs",
            )
        return list(zip(xs, ys, strict=True))

    def _is_pair(self, value: Any) -> bool:
        names = flatten(value, "a microbatch")[0].names("x")
        return (
            isinstance(value, tuple | list)
            and len(value) == 2
            and names != self._layouts["x"].names("x")
        )

    def _fields(self, x: Any, y: Any) -> Fields:
        fields: Fields = {}
        for root, value in (("x", x), ("y", y)):
            if value is None:
                continue
            layout, tensors = flatten(value, f"`{root}`")
            constants, captured = layout.constants(root), self._layouts[root].constants(root)
            if constants != captured:
                raise bad_input(
                    f"`{root}` has the constants {constants}, but the example had {captured}",
                    "pass values that change as tensors",
                )
            fields.update(zip(layout.names(root), tensors, strict=True))
        return fields

    def _weigh(self, microbatches: list[Microbatch]) -> None:
        for each in microbatches:
            if not all(name in each.fields for name in self._target_names):
                continue
            tensors = [each.fields[name] for name in self._target_names]
            if each.padding_rows:
                tensors = [
                    t[: -each.padding_rows] if t.dim() and len(t) > 1 else t for t in tensors
                ]
            target = self._layouts["y"].build(tensors)
            if callable(self._mean_over):
                each.weight = float(self._mean_over(target))
            else:
                each.weight = float((target != self._ignore_index).sum())


def check_mean(loss_fn: Any, mean_over: MeanOver) -> None:
    """The microbatches' losses are averaged, which is right only for the kind of mean stated."""
    if getattr(loss_fn, "reduction", None) == "sum":
        warn('loss_fn must return a mean, but its reduction is "sum"')
    by_class = isinstance(loss_fn, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss)
    if by_class and loss_fn.weight is not None and not callable(mean_over):
        warn(
            "with class weights, loss_fn divides by their sum; pass Pipeline "
            "mean_over=lambda y: loss_fn.weight[y].sum()"
        )


def concatenate(outputs: list[Any]) -> Any:
    """Joins the microbatches' outputs along their rows."""
    flat = [flatten(output, "the output") for output in outputs]
    columns = zip(*(tensors for _, tensors in flat), strict=True)
    return flat[0][0].build(
        torch.cat(each) if each[0].dim() else torch.stack(each) for each in columns
    )
