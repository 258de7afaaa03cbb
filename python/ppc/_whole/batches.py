"""Takes a collator's batch as it comes, and gives it the form that the plan has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ppc._split.structures import leaves, mapped


def is_number(value: Any) -> bool:
    return type(value) is int and value >= 0


def plain(batch: Any) -> Any:
    """A whole number, such as the longest of some packed sequences, becomes a size."""
    if isinstance(batch, list):
        return tuple(batch)
    if not isinstance(batch, Mapping):
        return batch
    return {
        name: torch.empty(each, 0, dtype=torch.uint8, device="cpu") if is_number(each) else each
        for name, each in batch.items()
        if each is not None
    }


@dataclass
class Form:
    """What is known of the batches from the example."""

    example: Any
    main: str = ""  # a field that has the rows, as in "x.input_ids"
    without_rows: set[str] = field(default_factory=set)
    by_row: set[str] = field(default_factory=set)
    attends_over_rows: bool = False

    def is_list(self, x: Any) -> bool:
        """Of microbatches. The default collator also makes a list, of the fields of one batch."""
        if not isinstance(x, list):
            return False
        if not (x and isinstance(self.example, tuple)):
            return True
        return _depth(x) > _depth(self.example)

    def as_x_and_y(self, given: Any) -> tuple[Any, Any]:
        """One pair, as a DataLoader gives it, or a list of pairs; or else an x alone."""
        extra = _depth(given) - _depth(self.example)
        if extra == 1 and len(given) == 2:
            return given[0], given[1]
        if extra == 2 and all(len(each) == 2 for each in given):
            return [each[0] for each in given], [each[1] for each in given]
        return given, None

    def rows(self, x: Any) -> int:
        return len(_named(x, "x").get(self.main, ()))

    def cut(self, x: Any, y: Any, micro: int) -> list[tuple[Any, Any]] | None:
        """Only where each field without rows is absent, or known to go by row. Otherwise None."""
        rows, fields = self.rows(x), _named(x, "x") | _named(y, "y")
        present = {name for name in self.without_rows if len(fields.get(name, ()))}
        if rows <= micro or any(
            each not in self.by_row or len(fields[each]) != rows for each in present
        ):
            return None

        def part(start: int) -> Any:
            def rows_of(path: Any, leaf: Any) -> Any:
                has_rows = isinstance(leaf, torch.Tensor) and leaf.dim() and len(leaf) == rows
                return leaf[start : start + micro] if has_rows else leaf

            return mapped((x, y), rows_of)

        return list(map(part, range(0, rows, micro)))


def _depth(value: Any) -> int:
    """A tokenizer's batch is a mapping, but no dict."""
    if isinstance(value, Mapping):
        value = list(value.values())
    return 1 + _depth(value[0]) if isinstance(value, tuple | list) and value else 0


def _named(value: Any, root: str) -> dict[str, torch.Tensor]:
    found = ((path, each) for path, each in leaves(value, (root,)))
    return {".".join(map(str, path)): x for path, x in found if isinstance(x, torch.Tensor)}


class MicrobatchCollator:
    """Collates each microbatch by itself, where a whole batch could not be cut afterwards."""

    def __init__(
        self, collate: Callable[[list[Any]], Any], form: Form, micro: int, has_y: bool
    ) -> None:
        self._collate, self._form, self._micro, self._has_y = collate, form, micro, has_y

    def __call__(self, samples: list[Any]) -> Any:
        if not self._form.without_rows:
            batch = self._collate(samples)
            # Fewer rows mean that it packs the samples.
            if self._form.rows(plain(batch[0] if self._has_y else batch)) >= len(samples):
                return batch
        starts = range(0, len(samples), self._micro)
        parts = [self._collate(samples[start : start + self._micro]) for start in starts]
        return tuple(map(list, zip(*parts, strict=True))) if self._has_y else parts
