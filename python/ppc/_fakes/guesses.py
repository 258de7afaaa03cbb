"""Answers a layer's questions about its data, as in `if mask.any():`, so that capture goes on."""

import functools
import inspect
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import sympy

from ppc._fakes import conversions

if TYPE_CHECKING:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

_MOST_REPEATS = 64  # of one question
_MOST_ANSWERS = 512
_MOST_PINS = 32
# For a number from the data that Python needs, by luck: how far a size lies above its least value,
# and what an element is.
MADE_UP_NUMBERS = ((0, 1), (1, 0), (2, 2))


class Answer(NamedTuple):
    site: int  # a hash of the whole stack of calls
    repeat: int  # how often the run has asked there before
    truth: bool


@dataclass(frozen=True)
class Way:
    """What decides a run's branches. A site's answer holds until another one is given for it."""

    usual: bool = False
    given: Mapping[tuple[int, int], bool] = field(default_factory=dict)  # by site and repeat
    checks: Mapping[int, bool] = field(default_factory=dict)  # the answers that pass them
    luck: int = 0  # for `generators.rigged`, and for made-up numbers


@dataclass
class Heard:
    """What a run's branches depended on."""

    answers: list[Answer] = field(default_factory=list)
    cut_short: bool = False  # A loop on the data had to be stopped.
    drew: bool = False  # from a generator of Python or NumPy
    made_up: bool = False  # It got a number, such as a loop's length, that the data decides.


class Guesser:
    """Answers as its way says, but for the places where that fails a check."""

    def __init__(self) -> None:
        self._pinned: dict[int, bool] = {}
        self._in_kernel = False
        self._shapes: Any = None  # a weak reference to its shape environment
        self.in_loss = False  # Its formula is being read, which must hold for all data.
        self.follow(Way(), None)

    def start(self, usual: bool, root: FrameType | None) -> None:
        self.follow(Way(usual), root)

    def follow(self, way: Way, root: FrameType | None) -> None:
        self._way = way
        self._root = id(root)  # PyTorch's caches outlive the run, and must not keep the layer.
        self._last: tuple[int, bool] | None = None
        self._latest: dict[int, Answer] = {}
        self._count = 0
        self.heard = Heard()

    def answer(self, question: Any = None) -> bool:
        answer = self._choose(self._way.usual)
        self.heard.answers.append(answer)
        return answer.truth

    def answer_with(self, usual: bool) -> bool:
        return self._choose(usual).truth

    def settle(self, expr: Any) -> bool:
        """Makes up its whole numbers from the data, as for `for expert in chosen:` or
        `self.experts[expert]`. Says whether that got any further."""
        shapes = self._shapes()
        unknown = shapes.replace(expr).free_symbols - shapes.backed_var_to_val.keys()
        if self.in_loss or not unknown or not all(each.is_integer for each in unknown):
            return False
        self.heard.made_up = True
        above, element = MADE_UP_NUMBERS[self._way.luck % len(MADE_UP_NUMBERS)]
        for each in sorted(unknown, key=str):
            limits = shapes.var_to_range[each]
            wanted = max(limits.lower, 1) + above if limits.lower >= 0 else element
            value = max(limits.lower, min(wanted, limits.upper))
            shapes.size_like.discard(each)  # PyTorch would not replace such a symbol by 1.
            shapes.guard_or_defer_runtime_assert(sympy.Eq(each, value), "made up")
        return not unknown & shapes.replace(expr).free_symbols

    def without_parts(self, size: Any) -> Any:
        """The sizes of the parts of a `split` depend on the data, but it checks their sum."""
        shapes = self._shapes()
        checks = (each.expr for group in shapes.deferred_runtime_asserts.values() for each in group)
        sums = [shapes.replace(x.lhs - x.rhs) for x in checks if isinstance(x, sympy.Eq)]
        while sums:
            zero = sums.pop().expand()
            for part in sorted(zero.free_symbols - shapes.backed_var_to_val.keys(), key=str):
                rest = (part - zero * zero.coeff(part)).expand()
                if zero.coeff(part) in (1, -1) and part not in rest.free_symbols:
                    size, *sums = (each.xreplace({part: rest}) for each in (size, *sums))
                    break
        return size.expand()

    def _choose(self, usual: bool) -> Answer:
        way, site = self._way, self._site()
        checked = self._pinned.get(site, way.checks.get(site))
        first = Answer(site, -1, usual if checked is None else checked)
        _, repeat, truth = self._latest.get(site, first)
        repeat, self._count = repeat + 1, self._count + 1
        truth = way.given.get((site, repeat), truth)
        patience = 1 if checked is None else _MOST_REPEATS
        if repeat >= patience * _MOST_REPEATS or (
            repeat and self._count > patience * _MOST_ANSWERS
        ):
            truth, self.heard.cut_short = not truth, True  # So that a loop on the data stops.
        self._last = None if (site, 0) in way.given else (site, truth)
        self._latest[site] = Answer(site, repeat, truth)
        return self._latest[site]

    def _site(self) -> int:
        frames = []
        frame = inspect.currentframe()
        while frame is not None and id(frame) != self._root:
            frames.append((frame.f_code.co_filename, _positions(frame.f_code)[frame.f_lasti // 2]))
            frame = frame.f_back
        return hash(tuple(frames))

    def avoid_last_answer(self) -> bool:
        """Says whether another run would differ."""
        if self._last is None or self._last[0] in self._pinned or len(self._pinned) >= _MOST_PINS:
            return False
        self._pinned[self._last[0]] = not self._last[1]
        return True

    @contextmanager
    def in_kernel(self) -> Iterator[None]:
        outer, self._in_kernel = self._in_kernel, True
        try:
            yield
        finally:
            self._in_kernel = outer

    def shape_environment(self) -> "ShapeEnv":
        """One that asks here about numbers from the data, as in `if len(chosen) == 0:`."""
        # This takes a second to import, which a trainer with a saved plan need not spend.
        from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

        guesser = self

        class Guessing(ShapeEnv):
            numbers_taken = 0  # how often a symbolic size had to be a plain number

            def evaluate_expr(self, expr: Any, *arguments: Any, **keywords: Any) -> Any:
                self.numbers_taken += bool(isinstance(expr, sympy.Expr) and expr.free_symbols)
                try:
                    return super().evaluate_expr(expr, *arguments, **keywords)
                except GuardOnDataDependentSymNode:
                    if _compares_two_counts(expr):
                        self.guard_or_defer_runtime_assert(sympy.Eq(*expr.args), "equal counts")
                        return sympy.true if isinstance(expr, sympy.Eq) else sympy.false
                    if expr.is_Relational or expr.is_Boolean:
                        if guesser._in_kernel:
                            raise
                        return sympy.true if guesser.answer(expr) else sympy.false
                    if conversions.may_be_converting() or not guesser.settle(expr):
                        raise
                return super().evaluate_expr(self.replace(expr), *arguments, **keywords)

        shapes = Guessing(duck_shape=False)
        self._shapes = weakref.ref(shapes)
        return shapes


@functools.lru_cache(1024)
def _positions(code: CodeType) -> list[Any]:
    """A frame's offset may move within an instruction, once Python has specialized that."""
    return list(code.co_positions())


def _compares_two_counts(expr: Any) -> bool:
    """As in `mse_loss(output[y > 0], y[y > 0])`. Whether they agree is a matter of the data."""
    return isinstance(expr, sympy.Eq | sympy.Ne) and all(
        side.is_Symbol and side.name.startswith("u") for side in expr.args
    )
