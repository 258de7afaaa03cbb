"""Finds out by trial which sizes of a batch may change, and which fields have its rows.

The model runs without weights on the example at other sizes. What it takes is a dimension.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import sympy
import torch

from ppc._base.expressions import Expr, Point, symbol
from ppc._model.data import resized
from ppc._whole.fitting import fit
from ppc._whole.rehearsal import LayerFailedError, Returned, Seen

Tensors = dict[str, torch.Tensor]
Axis = tuple[str, int]
Shape = tuple[Expr | None, ...]  # None where nothing fits
_MOST_ROWS_TRIED = 64
_OF_THE_DECODER = re.compile(r"y(\..*)?|x\.(labels|decoder_.*)")


@dataclass
class Sizes:
    """Where the dimensions lie, and what the layers returned for some values of them."""

    rows: int
    symbols: dict[Axis, str] = field(default_factory=dict)
    samples: list[tuple[Tensors, list[Returned]]] = field(default_factory=list)
    without_rows: set[str] = field(default_factory=set)
    by_row: set[str] = field(default_factory=set)  # of those: seen to have one entry for each row
    bad_rows: dict[int, LayerFailedError] = field(default_factory=dict)
    attends_over_rows: bool = False
    main: str = ""

    def point(self, tensors: Tensors) -> Point:
        sizes = {name: tensors[each].size(axis) for (each, axis), name in self.symbols.items()}
        return {"b": tensors[self.main].size(0), **sizes}

    def batches(self, names: set[str], multiple: int) -> list[Tensors]:
        """Those of the samples, with the dimensions of these names at distinct multiples."""
        axes = [axis for axis, name in self.symbols.items() if name in names]
        batches = [dict(tensors) for tensors, _ in self.samples]
        for name, axis in axes:
            lengths = sorted({each[name].size(axis) for each in batches})
            first = max(1, -(-lengths[0] // multiple))
            for each in batches:
                length = (first + lengths.index(each[name].size(axis))) * multiple
                each[name] = _resized(each[name], [axis], length)
        return batches

    def expressions(self) -> list[list[Shape]]:
        """For each tensor that each layer returns."""
        points = [self.point(tensors) for tensors, _ in self.samples]
        fixed = {name for name in points[0] if len({each[name] for each in points}) == 1}
        # A dimension that could not be varied is known by its value and its place.
        first = ["b", *(name for (_, axis), name in self.symbols.items() if not axis)]
        inner = [name for (each, _), name in self.symbols.items() if each == self.main]
        guesses = [
            {points[0][name]: name for name in reversed(names) if name in fixed}
            for names in (first, inner, ())
        ]
        fitted = functools.cache(lambda place, sizes: fit(sizes, points, guesses[place]))

        def shape(name: str, *seen: Seen) -> Shape:
            if name != "x" and (field := _passed_field(name)) in self.samples[0][0]:
                return self._shape_of(field, seen[0].shape)
            by_axis = enumerate(zip(*(each.shape for each in seen), strict=True))
            last = len(seen[0].shape) - 1 if seen[0].dtype.is_floating_point else None
            return tuple(fitted(axis and 1 + (axis == last), sizes) for axis, sizes in by_axis)

        return [
            list(map(shape, layer[0].layout.names("x"), *(each.tensors for each in layer)))
            for layer in zip(*(returned for _, returned in self.samples), strict=True)
        ]

    def _shape_of(self, field: str, seen: tuple[int, ...]) -> Shape:
        names = {(field, 0): "b"} | self.symbols
        return tuple(
            symbol(names[field, axis]) if (field, axis) in names else sympy.Integer(size)
            for axis, size in enumerate(seen)
        )


def _passed_field(name: str) -> str:
    """The layers pass the model's positional arguments on under names."""
    return re.sub(r"^x\.argument(?=\d)", "x.", name)


class Explorer:
    def __init__(
        self,
        example: Tensors,
        main: str,
        run: Callable[[Tensors], list[Returned]],
        optional: set[str],
        ignored: set[str],
        numbers: set[str],
    ) -> None:
        """The model does without `optional` fields, and never looks at `ignored` ones."""
        self._example, self._run, self._main = example, run, example[main]
        self._optional, self._ignored, self._numbers = optional, ignored, numbers
        self._base = example
        self._failure: LayerFailedError | None = None
        self.sizes = Sizes(len(self._main), main=main)

    def explore(self, seen: list[Returned], micro: int) -> Sizes:
        """`seen` is what the example gives."""
        sizes = self.sizes
        sizes.samples.append((self._example, seen))
        can_resize = self._find_rows()
        for name in (each for each in self._example if each in sizes.without_rows):
            axes = range(1 if name in self._numbers else self._example[name].dim())
            stem = re.sub(r"\W", "_", name.removeprefix("x."), flags=re.ASCII)
            sizes.symbols |= {(name, axis): f"{stem}_{axis}" for axis in axes}
        if can_resize:
            self._vary_rows(micro)
        if sizes.without_rows:
            self._keep(
                [{name: torch.cat([x, x]) if x.dim() else x for name, x in self._example.items()}]
            )
        for alike in self._classes():
            self._vary_length(alike)
        return sizes

    def _try(self, tensors: Tensors) -> list[Returned] | None:
        try:
            returned = self._run(tensors)
        except LayerFailedError as error:
            self._failure = error
            return None
        self._failure = None
        usual = self.sizes.samples[0][1]
        return returned if [x.form for x in returned] == [x.form for x in usual] else None

    def _keep(self, trials: Iterable[Tensors]) -> bool:
        """All of them or none: they must run, and leave every size with an expression."""
        samples, count = self.sizes.samples, len(self.sizes.samples)
        for tensors in trials:
            if (returned := self._try(tensors)) is None:
                break
            samples.append((tensors, returned))
        else:
            if None not in (
                x for layer in self.sizes.expressions() for each in layer for x in each
            ):
                return True
        del samples[count:]
        return False

    def _with_rows(self, rows: int, tensors: Tensors, names: Iterable[str]) -> Tensors:
        return tensors | {name: _resized(tensors[name], [0], rows) for name in names}

    def _have_rows(self) -> list[str]:
        without = self.sizes.without_rows
        return [name for name, each in self._example.items() if each.dim() and name not in without]

    def _find_rows(self) -> bool:
        """A field has the rows only if the model fails when it alone keeps its length."""
        sizes, example, main = self.sizes, self._example, self._main
        sizes.without_rows = self._numbers | {
            name for name, each in example.items() if each.dim() and len(each) != sizes.rows
        }
        doubtful = [
            name
            for name in self._have_rows()
            if name != sizes.main
            and name not in self._ignored
            and not _OF_THE_DECODER.fullmatch(name)
            if main.dim() < 2 or example[name].shape[:2] != main.shape[:2]
        ]
        rows = 3 if sizes.rows == 2 else 2
        more = self._with_rows(rows, example, self._have_rows())
        works = not (doubtful or sizes.without_rows) or self._try(more) is not None
        if works:
            earlier = example if sizes.rows > 1 else self._with_rows(3, example, doubtful)
            for name in doubtful:
                if self._try(more | {name: earlier[name]}) is not None:
                    sizes.without_rows.add(name)
                elif name in self._optional and example[name].dim() > 2:
                    sizes.by_row.add(name)  # such as pictures, of which a row may have none or two
        else:
            sizes.without_rows.update(doubtful)
        sizes.without_rows |= sizes.by_row
        gone = (sizes.without_rows & self._optional) - self._numbers
        plain = example | {name: example[name][:0] for name in gone}
        if gone and (returned := self._try(plain)) is not None:
            sizes.samples.append((plain, returned))
            self._base = plain
            return True
        sizes.without_rows -= sizes.by_row
        sizes.by_row = set()
        trial = self._with_rows(rows, example, self._have_rows())
        return not sizes.without_rows or self._try(trial) is not None

    def _vary_rows(self, micro: int) -> None:
        sizes = self.sizes

        def attempt(counts: Iterable[int]) -> None:
            for rows in (each for each in counts if each and each not in tried):
                tried.add(rows)
                tensors = self._with_rows(rows, self._base, self._have_rows())
                if (returned := self._try(tensors)) is not None:
                    sizes.samples.append((tensors, returned))
                    attended[rows] = [each.attended for each in returned[:-2]]
                elif self._failure:
                    sizes.bad_rows[rows] = self._failure

        tried: set[int] = set()
        attended: dict[int, list[frozenset[int]]] = {}  # The loss has rules of its own.
        attempt((1, 2, 3))
        sizes.attends_over_rows = attended.keys() >= {2, 3} and attended[2] != attended[3]
        if sizes.bad_rows.keys() - {1}:
            attempt((*range(min(micro, _MOST_ROWS_TRIED)), micro))

    def _classes(self) -> list[list[Axis]]:
        """The axes that have one size in the example."""
        by_size: dict[int, list[Axis]] = {}
        for name in self._have_rows():
            for axis, size in list(enumerate(self._example[name].shape))[1:]:
                by_size.setdefault(size, []).append((name, axis))
        return [axes for size, axes in by_size.items() if size > 1]

    def _vary_length(self, axes: list[Axis]) -> None:
        sizes = self.sizes
        is_text = not self._main.is_floating_point() and (sizes.main, 1) in axes
        if not self._vary(axes) and is_text and sizes.without_rows:
            self._name(axes)  # Only the other fields did not fit the trial.
            return
        for part in self._parts(axes):
            if self._vary(part):
                return

    def _parts(self, axes: list[Axis]) -> Iterator[list[Axis]]:
        """Those that may have their size by chance."""
        decoder = [each for each in axes if _OF_THE_DECODER.fullmatch(each[0])]
        if 0 < len(decoder) < len(axes):
            yield decoder
        if len(axes) > 1 and self.sizes.main != "x.input_ids":
            places = sorted({axis for _, axis in axes})  # as the height and width of pictures
            parts = [[each for each in axes if each[1] == at] for at in places]
            parts = parts[1:] or [[each] for each in axes]
            yield from (each for each in parts if each != decoder)

    def _name(self, axes: list[Axis]) -> None:
        taken = set(self.sizes.symbols.values())
        name = next(
            x for x in ("s", *(f"s{n}" for n in range(2, len(taken) + 3))) if x not in taken
        )
        self.sizes.symbols |= dict.fromkeys(axes, name)

    def _vary(self, axes: list[Axis]) -> bool:
        """Smaller sizes first, since the example may be as long as the model allows."""
        size, before = self._example[axes[0][0]].size(axes[0][1]), dict(self.sizes.symbols)
        self._name(axes)
        choices = [(size - 1, size // 2)] * (size > 4) + [
            (size + 1, 2 * size + 1),
            (2 * size, 3 * size),
        ]
        for lengths in choices:
            if self._keep(self._with_length(axes, each) for each in lengths):
                return True
        self.sizes.symbols = before
        return False

    def _with_length(self, axes: list[Axis], length: int) -> Tensors:
        names = {name for name, _ in axes}
        return self._base | {
            name: _resized(self._base[name], [at for each, at in axes if each == name], length)
            for name in names
        }


def _resized(tensor: torch.Tensor, axes: list[int], size: int) -> torch.Tensor:
    shape = [size if axis in axes else each for axis, each in enumerate(tensor.shape)]
    if tensor.is_meta:
        return tensor.new_empty(shape)
    return resized(tensor, shape, tensor.device)
