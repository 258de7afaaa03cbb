"""Turns what the trainer passes to a step into microbatches."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ppc._base.errors import bad_input, warn
from ppc._base.records import Job
from ppc._base.values import Layout, flatten
from ppc._train.declared import DeclaredFields, Fields

if TYPE_CHECKING:
    from ppc import _native


class Batcher:
    """`check_cut` is told the rows of a batch that is about to be cut, and whether it trains."""

    def __init__(
        self, job: Job, x: Layout, y: Layout, check_cut: Callable[[int, bool], None]
    ) -> None:
        self._layouts = {"x": x, "y": y}
        self._target_names = y.names("y")
        self._check_cut = check_cut
        self._declared = DeclaredFields(job)

    def is_listed(self, x: Any, y: Any) -> bool:
        """A list is one of microbatches, unless it is a batch of the example's own form."""
        root, value = ("y", y) if x is None else ("x", x)
        if not isinstance(value, list):
            return False
        layout = self._layouts[root]
        return not (layout.is_sequence and self._has_form(value, root))

    def prepare(
        self, executor: _native.Executor, x: Any, y: Any, training: bool
    ) -> list[_native.Microbatch]:
        declared = self._declared
        if self.is_listed(x, y):
            listed = [self._fields(declared, *each, training) for each in self._pairs(x, y)]
            for fields in listed:
                declared.check_padding(fields, training)
            return [executor.pad(fields, training) for fields in listed]
        batch = self._fields(declared, x, y, training)
        rows = declared.rows_of(batch)
        declared.check_cut(batch, training)
        declared.check_padding(batch, training)
        self._check_cut(rows, training)
        parts = executor.cut(batch, training)
        if rows and not parts:
            warn('the batch is less than one microbatch, so last_batch="drop" left none of it')
        return parts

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
        return (
            isinstance(value, tuple | list) and len(value) == 2 and not self._has_form(value, "x")
        )

    def _has_form(self, value: Any, root: str) -> bool:
        optional = self._declared.optional if self._declared else set()
        names = flatten(value, f"`{root}`")[0].names(root)
        expected = self._layouts[root].names(root)
        return names == [each for each in expected if each in names or each not in optional]

    def _fields(self, declared: DeclaredFields, x: Any, y: Any, training: bool) -> Fields:
        fields: Fields = {}
        absent = []
        for root, value in (("x", x), ("y", y)):
            if value is None:
                continue
            layout, tensors = flatten(value, f"`{root}`")
            fields.update(zip(layout.names(root), tensors, strict=True))
            names = self._layouts[root].names(root)
            absent += [each for each in names if each in declared.optional and each not in fields]
            constants = {
                name: each
                for name, each in layout.constants(root).items()
                if each is not None or name not in absent
            }
            if constants != (captured := self._layouts[root].constants(root)):
                raise bad_input(
                    f"`{root}` has the constants {constants}, but the example had {captured}",
                    "pass values that change as tensors",
                )
        for name in (name for name, each in fields.items() if each.requires_grad and training):
            raise bad_input(
                f"`{name}` requires a gradient, but a step gives none to its data",
                "make what computes it the first layer; or if that is not to train, detach it",
            )
        return fields | declared.empty(absent, fields)


def concatenate(outputs: list[Any]) -> Any:
    """Joins the microbatches' outputs along their rows."""
    flat = [flatten(output, "the output") for output in outputs]
    columns = zip(*(tensors for _, tensors in flat), strict=True)
    return flat[0][0].build(
        torch.cat(each) if each[0].dim() else torch.stack(each) for each in columns
    )
