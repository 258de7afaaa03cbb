"""Runs a layer once on fake tensors with symbolic sizes, and notes the path that it took."""

import contextvars
import dis
import functools
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor

from ppc._base.errors import Error, bad_input, fault
from ppc._base.expressions import Expr, Point, equal, evaluate, is_expressible, product, symbol
from ppc._base.layers import Layer, own_frame, split_metrics
from ppc._base.values import TensorType, Values, check_sendable, flatten
from ppc._costs.costs import Meter, Usage, size_expression
from ppc._fakes import conversions, isolation
from ppc._fakes.fake_ops import LikeReal
from ppc._fakes.guesses import Guesser, Heard, Way
from ppc._fakes.recall import RecallingMode, Results
from ppc._fakes.stand_ins import StandIns, Store, standing_in
from ppc._fakes.trials import Trial
from ppc._fakes.ways import Ways
from ppc._state import generators
from ppc._state.containers import Container, Slot

_NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
# These come as a plain RuntimeError or TypeError, some from outside any call that a mode sees.
_SIGNS_OF_NEEDING_DATA = (
    "tensor subclasses",
    "SymFloat",
    "non-nested SymInt",
    "got FakeTensor",
    "data is not allocated",
)


def needs_data(error: BaseException | None) -> bool:
    """Whether the layer failed only because its tensors are fake."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode  # slow to import

    signs = (each in str(error) for each in _SIGNS_OF_NEEDING_DATA)
    return isinstance(error, (GuardOnDataDependentSymNode, *_NEEDS_DATA)) or any(signs)


def fails_to_unpack(error: BaseException | None) -> bool:
    """Python has no class for it."""
    return isinstance(error, ValueError) and "values to unpack" in str(error)


@dataclass(frozen=True)
class Call:
    """A layer, and all that decides how it runs other than the sizes."""

    layer: Layer
    inputs: Values
    target: Values  # `y`, for the last layer
    unpack: bool
    device: torch.device
    autocast: torch.dtype | None
    containers: Callable[[], list[Container]]  # found only for the layers that run
    foreign: Mapping[int, str]  # the names of other layers' trainable parameters, by id
    backward: bool = True  # whether to follow the memory of its backward pass too
    results: Results = field(default_factory=dict, compare=False)  # which layers may share

    def run(self, inputs: list[torch.Tensor], target: list[torch.Tensor]) -> Any:
        result = self.run_with_metrics(inputs, target)
        return split_metrics(result)[0] if self.layer.loss_fn else result

    def run_with_metrics(self, inputs: list[torch.Tensor], target: list[torch.Tensor]) -> Any:
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            output = self.layer.call(self.inputs.layout.build(inputs), self.unpack)
            if self.layer.loss_fn is None:
                return output
            return self.layer.loss_fn(output, self.target.layout.build(target))


@dataclass(frozen=True)
class Path:
    """The layer does the same for all sizes that meet the conditions, as it did at `point`."""

    point: Point
    conditions: tuple[Expr, ...]
    outputs: Values | None = None
    usage: Usage | None = None
    error: BaseException | None = None
    from_kernel: bool = False  # where the error arose
    trial: Trial | None = None  # of that kernel
    heard: Heard = field(default_factory=Heard)
    misled: bool = False  # The error may come from a made-up number that no data would give.
    writes_input: bool = False
    writes: frozenset[Slot] = frozenset()

    @property
    def condition(self) -> Expr:
        return sympy.And(*self.conditions)


def run_on_fakes(call: Call, point: Point) -> Path:
    path = FakeRun(call, point, symbolic=True).run()
    if path.error is None:
        return path
    # Some code fails only on symbolic sizes, and errors read better with numbers in them.
    exact = run_at_sizes(call, point)
    return exact if exact.error is None else replace(exact, conditions=path.conditions)


def run_at_sizes(call: Call, point: Point) -> Path:
    return FakeRun(call, point, symbolic=False).run()


@contextmanager
def quietly() -> Iterator[None]:
    """Sizes are tried that may never occur, and PyTorch logs each fake kernel that fails."""
    logger = logging.getLogger(fake_tensor.__name__)
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        logger.disabled = disabled


@contextmanager
def _recording_gradients() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def faking() -> Iterator[None]:
    with quietly(), _recording_gradients(), enable_python_dispatcher():
        yield


def is_fault(path: Path) -> bool:
    error = path.error
    if path.misled:
        return False
    return fails_to_unpack(error) or (path.from_kernel and not needs_data(error))


def is_check(error: BaseException | None) -> bool:
    """Whether the layer's code meant to raise it. Only the instruction tells a `raise` apart."""
    if not isinstance(error, Exception):
        return isinstance(error, SystemExit)
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or needs_data(error) or isinstance(error, AttributeError):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _blame(path: Path) -> tuple[bool, int]:
    """Ranks the errors of all answers: a `raise` is likelier a check, the more so an early one."""
    frame = own_frame(path.error)
    if frame is None or needs_data(path.error):
        return True, 0
    return not is_check(path.error), frame.lineno or 0


def _answers(way: Way, heard: Heard) -> set[Any]:
    return {way.luck, *((each.site, each.truth) for each in heard.answers)}


def _alike(first: Path, second: Path) -> bool:
    one, other = first.outputs, second.outputs
    return bool(one and other and one.without_gradients() == other.without_gradients())


def _either(first: Path, second: Path) -> Path:
    """The branch that does more work gives the times."""
    assert first.outputs and first.usage and second.outputs and second.usage
    pairs = zip(first.outputs.types, second.outputs.types, strict=True)
    types = tuple(one if one.requires_grad else other for one, other in pairs)
    return replace(
        first,
        usage=first.usage.either(second.usage),
        outputs=replace(first.outputs, types=types),
        writes_input=first.writes_input or second.writes_input,
        writes=first.writes | second.writes,
    )


def _with_unproved_memory(path: Path) -> Path:
    assert path.usage
    recordings = tuple(replace(each, complete=False) for each in path.usage.recordings)
    return replace(path, usage=replace(path.usage, recordings=recordings))


class FakeRun:
    def __init__(self, call: Call, point: Point, symbolic: bool) -> None:
        # These take a second to import, which a trainer with a saved plan need not spend.
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        self._call = call
        self._point = point
        self._guesser = Guesser()
        self._shapes = self._guesser.shape_environment()
        self._sizes: dict[str, Any] = dict(point)
        self._ours: dict[Expr, Expr] = {}  # by PyTorch's symbols
        self._conditions: list[Expr] = []
        for name, value in point.items():
            # PyTorch takes every symbolic size to be at least 2.
            if not symbolic or value < 2:
                self._conditions.append(equal(symbol(name), value))
                continue
            theirs = self._shapes.create_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
            self._sizes[name] = self._shapes.create_symintnode(theirs, hint=value)
            self._ours[theirs] = symbol(name)
            self._conditions.append(symbol(name) >= 2)
        self._mode = RecallingMode(self._shapes, call.results)

    def run(self) -> Path:
        ways, runs = Ways(), []
        with faking():
            for way in ways:
                path = self._go(way)
                ways.note(way, self._guesser.heard, path.error is None)
                runs.append((path, _answers(way, self._guesser.heard)))
        path = self._merge(runs, ways.complete)
        for guard in self._shapes.guards:
            self._conditions.append(self._translate(guard.expr))
        return replace(path, conditions=tuple(dict.fromkeys(self._conditions)))

    def _merge(self, runs: list[tuple[Path, set[Any]]], complete: bool) -> Path:
        """Branches that return must agree. One that raises is a check, which good data passes."""
        usual = next((path for path, _ in runs if path.outputs), runs[0][0])
        good = [path for path, _ in runs if _alike(path, usual)]
        covered = set().union(*(answers for path, answers in runs if _alike(path, usual)))
        # Answers that fail only together may contradict each other, as with `if padded:` twice.
        bad = [path for path, answers in runs if not answers <= covered]
        for path in bad:
            if isinstance(path.error, Error):
                raise path.error
            if is_fault(path):
                return path
            if path.outputs:
                raise fault(
                    "shape-mismatch",
                    f"depending on its data, the layer returns {usual.outputs} or {path.outputs}",
                    "return the same types from every branch",
                    self._call.layer.location,
                )
        if not good:
            return max([path for path in bad if not path.misled] or bad, key=_blame)
        merged = functools.reduce(_either, good)
        unseen = any(needs_data(path.error) for path, _ in runs)
        unseen |= not all(is_check(path.error) for path in bad)
        return merged if complete and not unseen else _with_unproved_memory(merged)

    def _go(self, way: Way) -> Path:
        self._guesser.follow(way, inspect.currentframe())
        holders = (container.holder for container in self._call.containers())
        with generators.rigged(holders, self._call.layer.name, way.luck):
            bound = conversions.names_bound()
            path = contextvars.copy_context().run(self._attempt)
        if conversions.names_bound() > bound:
            return self._go(way)
        heard = self._guesser.heard
        # The first numbers suit any code, except as the index of a lone entry.
        misled = heard.made_up and (way.luck > 0 or isinstance(path.error, IndexError))
        return replace(path, heard=heard, misled=misled)

    @contextmanager
    def _standing_in(
        self, planted: Sequence[Store] = (), watch: bool = False
    ) -> Iterator[StandIns]:
        with standing_in(self._call.containers(), self._fake_weight, planted, watch) as weights:
            yield weights
        self._guesser.heard.drew = weights.drew

    def _attempt(self) -> Path:
        call, layer = self._call, self._call.layer
        check = functools.partial(isolation.check_operation, call.foreign, self._mode)
        like_real = LikeReal(self._guesser, check)
        parameters = layer.parameters()
        # The fake mode is innermost, since a generator's state is a real tensor.
        with self._standing_in() as weights, self._mode:
            meter = Meter(weights.tensors, weights.parameters)
            leaves = [list(map(self._fake, each.types)) for each in (call.inputs, call.target)]
            # Not leaves, which the layer could not write to.
            inputs, target = ([each.clone() for each in group] for group in leaves)
            try:
                with like_real, meter.counting(inputs, target):
                    result = call.run(inputs, target)
            except isolation.Intrusion as intrusion:
                intrusion.refuse(layer)
            except Error:
                raise
            except (Exception, SystemExit) as error:
                from_kernel = error is like_real.failure
                trial = like_real.trial if from_kernel else None
                return Path(self._point, (), error=error, from_kernel=from_kernel, trial=trial)
            try:
                outputs, tensors = self._read(result)
            except Error as error:
                return Path(self._point, (), error=error)
            known = [*leaves[0], *(weights.by_original.get(id(each), each) for each in parameters)]
            isolation.check_leaves(layer, tensors, known, weights.tensors + leaves[1])
            # Costs are read at each dimension's largest size, which is not 1.
            small = any(size == 1 for name, size in self._point.items() if name != "b")
            usage = meter.finish(tensors, self._ours, call.backward and not small)
        return Path(
            self._point,
            (),
            outputs,
            usage.map(self._bound),
            writes_input=any(each._version > 0 for each in inputs + target),
            writes=weights.slots,
        )

    def _fake_weight(self, like: torch.Tensor) -> torch.Tensor:
        if id(like) in self._call.foreign:
            return like  # So that its use is noticed.
        # A scalar on the host may meet tensors on any device.
        device = like.device if like.dim() == 0 and like.is_cpu else self._call.device
        with self._mode:
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)

    def _fake(self, given: TensorType) -> torch.Tensor:
        shape = [evaluate(size, self._sizes) for size in given.sizes]
        tensor = torch.empty(shape, dtype=given.dtype, device=self._call.device)
        return tensor.requires_grad_(given.requires_grad)

    def _read(self, result: Any) -> tuple[Values, list[torch.Tensor]]:
        layer = self._call.layer
        root = "loss" if layer.loss_fn else "output"
        layout, tensors = flatten(result, f"the {root} of layer `{layer.name}`")
        types = []
        for name, tensor in zip(layout.names(root), tensors, strict=True):
            check_sendable(tensor, f"`{name}` of layer `{layer.name}`")
            sizes = tuple(self._output_size(name, size) for size in tensor.shape)
            types.append(TensorType(name, tensor.dtype, sizes, tensor.requires_grad))
        return Values(layout, tuple(types)), tensors

    def _output_size(self, name: str, size: Any) -> Expr:
        expr = size_expression(size)
        if not expr.free_symbols <= self._ours.keys():
            expr = self._guesser.without_parts(expr)
        if not expr.free_symbols <= self._ours.keys():
            raise bad_input(
                f"a size of `{name}` depends on the data, so the next rank cannot know it",
                "pad it to a fixed size, or join this layer with those that undo the selection",
                self._call.layer.location,
            )
        return self._translate(expr)

    def _translate(self, expr: Expr) -> Expr:
        """Where a model cannot express it, the path holds only for these very sizes."""
        ours = expr.xreplace(self._ours)
        if is_expressible(ours):
            return ours
        values = {each: sympy.Integer(self._point[each.name]) for each in ours.free_symbols}
        self._conditions += [sympy.Eq(name, value) for name, value in values.items()]
        return sympy.Integer(ours.xreplace(values)) if isinstance(ours, sympy.Expr) else sympy.true

    def _bound(self, amount: Expr) -> Expr:
        """For costs, a size that depends on the data counts as its limit, or else as all tokens."""
        values = dict(self._ours)
        for unknown in amount.free_symbols - values.keys():
            limit = self._shapes.var_to_range[unknown].upper
            tokens = product(tuple(map(symbol, self._point)))
            values[unknown] = limit if limit.is_Integer and limit < 1 << 31 else tokens
        return self._translate(amount.xreplace(values))


def same_structure(first: Values, second: Values) -> bool:
    """Whether only the sizes differ."""

    def structure(values: Values) -> tuple[Any, ...]:
        return values.layout, [(t.dtype, len(t.sizes), t.requires_grad) for t in values.types]

    return structure(first) == structure(second)


def concrete_shapes(values: Values, point: Mapping[str, int]) -> list[list[int]]:
    return [[evaluate(size, point) for size in each.sizes] for each in values.types]
