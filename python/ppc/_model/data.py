"""Reads the types of a batch from the user's example, and the dimensions that vary in it."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from ppc._base.errors import bad_input, unknown_name
from ppc._base.expressions import MAX_ROWS, ROWS, Domain, Expr, Point, symbol
from ppc._base.values import TensorType, Values, check_sendable, flatten


@dataclass(frozen=True)
class Dim:
    """A size that may change with each microbatch. The proof covers every value in its range.

    With `typical`, `max` is only a far limit: costs and buffers are for the typical value, and no
    peak is proved.
    """

    name: str
    min: int
    max: int
    multiple_of: int = 1
    typical: int | None = None

    def __post_init__(self) -> None:
        if not (self.name.isidentifier() and self.name.isascii()) or self.name == "b":
            raise bad_input(
                f"`{self.name}` cannot name a dimension",
                "use letters, digits and underscores; `b` is taken by the rows",
            )
        numbers = (self.min, self.max, self.multiple_of)
        if not (
            all(type(n) is int for n in numbers)
            and self.multiple_of >= 1
            and 0 <= self.min <= self.max - self.max % self.multiple_of >= 1
        ):
            raise bad_input(
                f"{self} has no usable values",
                "give positive integers, with min up to max; min may also be 0",
            )
        if self.typical is not None and not (
            type(self.typical) is int
            and self.min <= self.typical <= self.max
            and self.typical % self.multiple_of == 0
        ):
            raise bad_input(
                f"{self} cannot take its typical value", "give one of its values as `typical`"
            )

    @property
    def largest(self) -> int:
        """The largest value that costs and buffers allow for."""
        return self.max - self.max % self.multiple_of if self.typical is None else self.typical


Dynamic = Mapping[str, Mapping[int, Dim]]


class Data:
    """The example's types. Rows lie along the first axis, unless a `Dim` is declared for that.

    A tensor with one row is shared.
    """

    def __init__(self, example: Any, dynamic: Dynamic) -> None:
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise bad_input("the example is not a pair", "pass example=(x, y), as for train_step")
        flat = {root: flatten(each, f"`{root}`") for root, each in zip("xy", example, strict=True)}
        self.tensors = {
            name: tensor
            for root, (layout, tensors) in flat.items()
            for name, tensor in zip(layout.names(root), tensors, strict=True)
        }
        if not (
            isinstance(dynamic, Mapping)
            and all(isinstance(each, Mapping) for each in dynamic.values())
        ):
            raise bad_input(f"dynamic is {dynamic!r}", 'name the field and axis: {"x": {1: dim}}')
        self._without_rows = {
            name for field, axes in dynamic.items() if 0 in axes for name in self._names_in(field)
        }
        self.rows = self._count_rows()
        self._sizes = {name: self._fixed_sizes(name) for name in self.tensors}
        self._example = {"b": self.rows}
        self.dims: dict[str, Dim] = {}
        for field, axes in dynamic.items():
            for axis, dim in axes.items():
                self._mark(field, axis, dim)
        self.x, self.y = (
            Values(layout, tuple(map(self._type_of, layout.names(root))))
            for root, (layout, _) in flat.items()
        )

    @property
    def assumptions(self) -> list[Expr]:
        dims = [dim for dim in self.dims.values() if dim.multiple_of > 1]
        return [sympy.Eq(symbol(dim.name) % dim.multiple_of, 0) for dim in dims]

    def domain(self) -> Domain:
        ranges = [(dim.name, dim.min, dim.max) for dim in self.dims.values()]
        return Domain((("b", 1, MAX_ROWS), *ranges), tuple(self.assumptions))

    def typical_point(self) -> Point:
        """The example's sizes, other than 0 and 1, at which code is apt to take a special path."""
        return {name: max(2, value) for name, value in self._example.items()}

    def _first_sizes(self) -> dict[str, int]:
        """Of the fields that may have rows."""
        fields = ((n, each) for n, each in self.tensors.items() if n not in self._without_rows)
        return {name: each.size(0) for name, each in fields if each.dim()}

    def _count_rows(self) -> int:
        """Where the fields disagree, most are taken to be right, so that the odd one is named."""
        sizes = list(self._first_sizes().values())
        rows = statistics.mode([each for each in sizes if each > 1] or [max(sizes, default=0)])
        if not sizes and self._without_rows:
            raise bad_input(
                "the example has no rows, since dynamic= declares the first axis of every field",
                "leave that axis undeclared in a field with one entry for each sample; or give "
                "packed fields a first axis of size 1",
            )
        if rows == 0 or not any(name.startswith("x") for name in self.tensors):
            raise bad_input(
                "the example has no rows",
                "make x a tensor, or a tuple or dict of tensors, with the batch on the first axis",
            )
        return rows

    def _fixed_sizes(self, name: str) -> list[Expr]:
        tensor = self.tensors[name]
        check_sendable(tensor, f"`{name}`")
        sizes = [sympy.Integer(size) for size in tensor.shape]
        if not sizes or name in self._without_rows:
            return sizes
        if sizes[0] == self.rows:
            sizes[0] = ROWS
        elif sizes[0] != 1 or name in ("x", "y"):
            other = next(each for each, size in self._first_sizes().items() if size == self.rows)
            raise bad_input(
                f"`{name}` has {sizes[0]} rows, but `{other}` has {self.rows}",
                "put the batch on the first axis of every tensor; or declare a first axis that is "
                f'not the rows, as in dynamic={{"{name}": {{0: ppc.Dim("n", min, max)}}}}',
            )
        return sizes

    def _names_in(self, field: str) -> list[str]:
        names = [name for name in self.tensors if f"{name}.".startswith(f"{field}.")]
        if not names:
            raise unknown_name("field", field, sorted({"x", "y", *self.tensors} - {field}))
        return names

    def _mark(self, field: str, axis: int, dim: Dim) -> None:
        names = self._names_in(field)
        if not isinstance(dim, Dim) or self.dims.setdefault(dim.name, dim) != dim:
            raise bad_input(
                f"axis {axis} of `{field}` is given as {dim!r}",
                'give a ppc.Dim("s", min, max), with one range for each name',
            )
        ranks = {name: self.tensors[name].dim() for name in names}
        # Counting from the end never reaches the first axis: only 0 declares that.
        names = [name for name, rank in ranks.items() if -rank < axis < rank]
        if not names:
            raise bad_input(
                f"`{field}` has no axis {axis} beside its rows",
                "name a later axis, or 0 for a first axis that is not the rows",
            )
        for name in names:
            size = self.tensors[name].size(axis)
            if self._example.setdefault(dim.name, size) != size:
                raise bad_input(
                    f"`{dim.name}` is {size} in `{name}`, but {self._example[dim.name]} elsewhere",
                    "give sizes that differ their own ppc.Dim",
                )
            self._sizes[name][axis] = symbol(dim.name)

    def _type_of(self, name: str) -> TensorType:
        return TensorType(name, self.tensors[name].dtype, tuple(self._sizes[name]))


def resized(tensor: torch.Tensor, shape: list[int], device: torch.device) -> torch.Tensor:
    """Repeats or cuts real data to another shape, so that indices in it stay valid."""
    if tensor.is_meta or not tensor.numel():
        return torch.ones(shape, dtype=tensor.dtype, device=device)
    tensor = tensor.detach().to(device)
    for axis, size in enumerate(shape):
        tensor = tensor.index_select(axis, torch.arange(size, device=device) % tensor.size(axis))
    return tensor
