"""Reads from a recording what a layer holds at given sizes, in the terms of a model file."""

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from fractions import Fraction
from typing import Any

import sympy

from ppc._base.expressions import Point
from ppc._base.spreading import SPLITTABLE
from ppc._costs.kernels import Kernel, Operand
from ppc._costs.lifetimes import NEVER, Node, Recording

# The executor's totals and flags, the optimizer's step counts, and scalars that kernels wrap.
SMALL_TENSORS = 4096
_GENERATOR_BYTES = 5056  # the state of the CPU's
# By node, the edges of the factors, as in executor/src/autograd/autograd_nodes.cc.
_PRODUCTS = {
    **dict.fromkeys(("AddmmBackward0", "BaddbmmBackward0"), (1, 2)),
    **dict.fromkeys(("MmBackward0", "BmmBackward0", "ConvolutionBackward0"), (0, 1)),
}
_TRANSPARENT = ("AccumulateGrad", "CopySlices", "CopyBackwards", "NotImplemented")
_REPLAY_COPIES_BYTES = 1 << 20  # Recomputation copies a tensor of up to this size every time.


class Until(enum.IntEnum):
    WEIGHT_GRADIENT = 0
    INPUT_GRADIENT = 1
    FORWARD = 2


@dataclass(frozen=True)
class Pass:
    """This and the next two classes are as in model.proto, which describes their fields."""

    bytes: int = 0
    bytes_with_outputs: int = 0
    bytes_with_gradients: int = 0
    waiting_bytes: int = 0
    finishing_bytes: int = 0

    def plus(self, extra: int) -> "Pass":
        return replace(
            self,
            bytes=self.bytes + extra,
            bytes_with_outputs=self.bytes_with_outputs + extra,
            bytes_with_gradients=self.bytes_with_gradients + extra,
        )

    def either(self, other: "Pass") -> "Pass":
        return Pass(*map(max, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Member:
    type_bytes: int
    gradient_bytes: int
    needed: Until
    bytes: int = 0
    view_of_input: int | None = None
    view_of_output: int | None = None
    frees_gradient: bool = True
    strided: bool = False
    channels_last: bool = False  # Strided, but in a way that layers take without a copy.

    def either(self, other: "Member") -> "Member":
        same = (self.view_of_input, self.view_of_output) == (
            other.view_of_input,
            other.view_of_output,
        )
        return Member(
            self.type_bytes,
            max(self.gradient_bytes, other.gradient_bytes),
            min(self.needed, other.needed),
            max(self.bytes, other.bytes, 0 if same else self.type_bytes),
            self.view_of_input if same else None,
            self.view_of_output if same else None,
            self.frees_gradient and other.frees_gradient,
            self.strided or other.strided,
            self.channels_last and other.channels_last,
        )


@dataclass(frozen=True)
class Memory:
    own_activation_bytes: int
    own_weight_grad_bytes: int
    forward: Pass
    backward: Pass
    backward_input: Pass
    backward_weight: Pass
    eval_bytes: int
    inputs: tuple[Member, ...]
    outputs: tuple[Member, ...]
    opaque: bool
    replay_bytes: int

    complete: bool  # If not, the figures are lower bounds.
    has_product: bool
    lasting_bytes: int  # held throughout: autocast's copies, and what it stores or borrows
    state_bytes: int  # of its tensors that do not train

    @property
    def shared_activation_bytes(self) -> int:
        saved = sum(each.type_bytes for each in self.inputs if each.needed < Until.FORWARD)
        return saved + sum(each.bytes for each in self.outputs)

    @property
    def shared_weight_grad_bytes(self) -> int:
        members = (*self.inputs, *self.outputs)
        tensors = sum(each.type_bytes for each in members if each.needed == Until.WEIGHT_GRADIENT)
        return tensors + sum(e.gradient_bytes for e in self.outputs if not e.frees_gradient)

    def either(self, other: "Memory") -> "Memory":
        """Enough for both."""
        merged: dict[str, Any] = {}
        for name, ours in vars(self).items():
            theirs = getattr(other, name)
            if isinstance(ours, tuple):
                merged[name] = tuple(map(Member.either, ours, theirs))
            else:
                merged[name] = ours.either(theirs) if isinstance(ours, Pass) else max(ours, theirs)
        merged["complete"] = self.complete and other.complete
        return Memory(**merged)

    def holding(self, extra: int, until: Until) -> "Memory":
        """With one more tensor from the start of its forward pass."""
        grown = replace(self, eval_bytes=self.eval_bytes + extra)
        if until == Until.FORWARD:
            return replace(grown, forward=self.forward.plus(extra))
        deferred = extra if until == Until.WEIGHT_GRADIENT else 0
        return replace(
            grown,
            own_activation_bytes=self.own_activation_bytes + extra,
            own_weight_grad_bytes=self.own_weight_grad_bytes + deferred,
        )


def memory_at(
    recording: Recording, point: Point, reads_inputs: bool, after_product: bool
) -> Memory:
    """Enough wherever the layer lies in its stage.

    Args:
        reads_inputs: Whether its inputs are the step's data, as the first layer's are.
        after_product: Whether an earlier layer has a product, which decides where the executor
            cuts the backward pass of a first stage.
    """
    reading = _Reading(recording, point, reads_inputs)
    memory = reading.memory(reading.early_nodes(products=True, inputs=after_product))
    if any(node.is_input for node in recording.nodes):
        memory = memory.either(reading.memory(reading.early_nodes(products=False, inputs=True)))
    return memory


def with_copies(chain: Sequence[Memory]) -> list[Memory]:
    """Each layer was traced on contiguous tensors, and may copy those of a neighbour that are not.

    A layer without a product may well pass such an order of the axes on.
    """
    layers = list(chain)
    for index in range(1, len(layers)):
        given, layer = layers[index - 1].outputs, layers[index]
        for sent, taken in zip(given, layer.inputs, strict=False):
            if sent.strided and not sent.channels_last:
                layer = layer.holding(taken.type_bytes, taken.needed)
        layers[index] = replace(layer, outputs=_inherit(layer.outputs, given, layer))
    for index in reversed(range(len(layers) - 1)):
        given, layer = layers[index + 1].inputs, layers[index]
        copied = [
            output
            for output, taken in zip(layer.outputs, given, strict=False)
            if taken.strided and not taken.channels_last
        ]
        extra = sum(each.gradient_bytes for each in copied)
        deferred = sum(each.gradient_bytes for each in copied if not each.frees_gradient)
        layers[index] = replace(
            layer,
            own_weight_grad_bytes=layer.own_weight_grad_bytes + deferred,
            backward=layer.backward.plus(extra),
            backward_input=layer.backward_input.plus(extra),
            inputs=_inherit(layer.inputs, given, layer),
        )
    return layers


def scalable(chain: Sequence[Memory], larger: Sequence[Memory], share: Fraction) -> list[Memory]:
    """The verifier scales evaluation with the rows, but the scores of all pairs grow faster.

    `chain` is for that share of the rows of `larger`.
    """
    layers, given = [], Fraction(0)
    for small, large in zip(chain, larger, strict=True):
        needed = math.ceil(max(Fraction(small.eval_bytes), large.eval_bytes * share) + given)
        layers.append(replace(small, eval_bytes=needed))
        # The next layer holds these outputs, and the inputs of which they are views.
        passed = given if any(each.view_of_input is not None for each in small.outputs) else 0
        pairs = zip(small.outputs, large.outputs, strict=True)
        excess = (own.bytes * share - trained.bytes for trained, own in pairs)
        given = passed + sum((each for each in excess if each > 0), Fraction(0))
    return layers


def _inherit(
    members: tuple[Member, ...], sources: tuple[Member, ...], layer: Memory
) -> tuple[Member, ...]:
    """Convolutions and pooling keep channels last too."""
    inherited = []
    for member in members:
        for source in sources:
            alike = source.type_bytes == member.type_bytes and not layer.has_product
            if source.strided and not member.strided and (alike or source.channels_last):
                member = replace(member, strided=True, channels_last=source.channels_last)
        inherited.append(member)
    return tuple(inherited)


class _Sizes:
    """Evaluates PyTorch's expressions. A size that depends on the data counts as its limit."""

    def __init__(self, recording: Recording, point: Point) -> None:
        self._values = {each: sympy.Integer(point[name]) for each, name in recording.names.items()}
        self._known: dict[Any, int] = {}
        self._fewest = dict.fromkeys(recording.limits, sympy.Integer(1))
        self.sure = True
        for symbol, limit in recording.limits.items():
            self._values[symbol] = sympy.Integer(self.of(limit))
        self.sure &= all(self.of(expr) == value for expr, value in recording.pinned.items())

    def of(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.of, value))
        if isinstance(value, Operand):
            return Operand(self.of(value.shape), self.of(value.strides), value.dtype)
        if isinstance(value, Kernel):
            return Kernel(
                value.name, value.on_cpu, self.of(value.arguments), self.of(value.results)
            )
        if isinstance(value, sympy.Basic) and value not in self._known:
            self._known[value] = self._evaluate(value)
        return self._known[value] if isinstance(value, sympy.Basic) else value

    def _evaluate(self, expr: Any) -> int:
        if unknown := expr.free_symbols - self._values.keys():
            self.sure = False
            expr = expr.xreplace(dict.fromkeys(unknown, sympy.Integer(1)))
        most = int(expr.xreplace(self._values))
        if expr.free_symbols.isdisjoint(self._fewest):
            return most
        return max(most, int(expr.xreplace(self._values | self._fewest)))  # as for n - selected


class _Reading:
    def __init__(self, recording: Recording, point: Point, reads_inputs: bool) -> None:
        self._record = recording
        self._sizes = _Sizes(recording, point)
        self._inputs = [] if reads_inputs else recording.inputs
        self._start, self._end = recording.backward_start, len(recording.operations)
        self._bytes: list[int] = [self._sizes.of(each.bytes) for each in recording.blocks]
        self._scratch = [0] * self._end
        for at, operation in enumerate(recording.operations):
            if operation.kernel:
                kernel = self._sizes.of(operation.kernel)
                self._scratch[at] = kernel.scratch_bytes()
                for block in operation.makes[-1:]:
                    self._bytes[block] = max(self._bytes[block], kernel.storage_bytes())
        self._made = {i for i, each in enumerate(recording.blocks) if each.born >= 0}
        self._shared = {i for i in self._made if recording.blocks[i].shared}
        self._results = self._among(each.block for each in recording.outputs)
        self._own = self._made - self._shared - self._results
        self._saved = {
            i
            for i in self._own
            if recording.blocks[i].born < self._start <= recording.blocks[i].died
        }
        self._last_use = dict.fromkeys(range(len(self._bytes)), -1)
        for at, operation in enumerate(recording.operations):
            ended = at if operation.node is None else recording.nodes[operation.node].ended
            for block in operation.reads:
                self._last_use[block] = max(self._last_use[block], at, ended)
        for node in recording.nodes:
            for block in node.takes:
                ended = self._end if node.is_input else node.ended
                self._last_use[block] = max(self._last_use[block], ended)

    def early_nodes(self, products: bool, inputs: bool) -> list[bool]:
        """Those that the first half of a split backward pass runs: they lead to one of these."""
        early: list[bool] = []
        for node in self._record.nodes:
            ends_here = (inputs and node.is_input) or (products and node.name in _PRODUCTS)
            ends_here |= SPLITTABLE.get(node.name, False)
            early.append(ends_here or any(early[each] for each in node.edges if each is not None))
        return early

    def memory(self, early: list[bool]) -> Memory:
        record = self._record
        late, late_operations, kept = self._cut(early)
        stored = {i for i in self._saved if record.blocks[i].died == NEVER and record.complete}
        own = self._total(self._saved)
        gradients = self._among(each.gradient for each in self._inputs)
        taken = self._total({each.gradient for each in self._inputs} - {None})
        # An input's gradient may be a view of something larger.
        excess = max(0, taken - sum(self._gradient_bytes(each) for each in self._inputs))
        waiting, finishing = self._waiting(gradients)
        blocks = self._own - finishing
        operations = range(self._start, self._end)
        whole = self._pass(self._series(blocks, operations, waiting), own)
        whole = replace(
            whole,
            waiting_bytes=self._total(waiting) + excess,
            finishing_bytes=max((self._bytes[each] for each in finishing), default=0),
        )
        early_operations = [each for each in operations if each not in late_operations]
        first = self._pass(self._series(blocks - late, early_operations, kept), own)
        second = max(
            self._series(blocks & late, late_operations, waiting)[self._start :], default=0
        )
        deferred = self._total(kept & self._own) + excess
        if record.recomputing:
            # Each checkpoint keeps a generator's state, and each half recomputes from all that.
            own += _GENERATOR_BYTES * len(record.recomputing)
            whole, first = whole.plus(_GENERATOR_BYTES), first.plus(_GENERATOR_BYTES)
            deferred, second = deferred + own, whole.bytes
            kept |= {i for i, each in enumerate(record.blocks) if each.born < 0}
        forward = self._series(self._made - self._shared, range(self._start), ())[: self._start]
        return Memory(
            own_activation_bytes=own,
            own_weight_grad_bytes=deferred if record.complete else 0,
            forward=Pass(max(0, max(forward, default=0) - own - self._total(self._results))).plus(
                SMALL_TENSORS
            ),
            backward=whole.plus(SMALL_TENSORS),
            backward_input=first.plus(SMALL_TENSORS),
            backward_weight=Pass(
                second + SMALL_TENSORS, 0, 0, self._total(waiting & late), whole.finishing_bytes
            ),
            eval_bytes=self._eval_bytes() + SMALL_TENSORS,
            inputs=tuple(self._input(each, kept) for each in self._inputs),
            outputs=tuple(self._output(at, kept) for at in range(len(record.outputs))),
            opaque=any(map(_is_opaque, record.nodes)),
            replay_bytes=sum(
                size for size, written in record.state if written or size <= _REPLAY_COPIES_BYTES
            ),
            complete=record.complete and self._sizes.sure,
            has_product=any(node.name in _PRODUCTS for node in record.nodes),
            lasting_bytes=self._total(self._shared | stored) + record.outside_bytes,
            state_bytes=sum(size for size, _ in record.state),
        )

    def _cut(self, early: list[bool]) -> tuple[set[int], set[int], set[int]]:
        """The blocks and operations of the second half, and the blocks that are kept for it."""
        record = self._record
        late: set[int] = set()
        operations: set[int] = set()
        kept: set[int] = set()
        resumed = {at for at, is_early in enumerate(early) if not is_early}
        for at, node in enumerate(record.nodes):
            late_edges = [
                i for i, each in enumerate(node.edges) if each in resumed and not early[each]
            ]
            if early[at] and set(late_edges) & set(_PRODUCTS.get(node.name, ())):
                resumed.add(at)
                gives = dict(enumerate(node.gives))
                late |= self._among(map(gives.get, late_edges)) - set(node.takes)
            if at in resumed:
                kept.update(node.takes)
        for at in range(self._start, self._end):
            operation = record.operations[at]
            is_late = operation.node is not None and not early[operation.node]
            if is_late or late.intersection(operation.makes + operation.reads):
                operations.add(at)
                late.update(operation.makes)
            if at in operations or operation.node in resumed:
                kept.update(operation.reads)
        return late, operations, kept - late

    def _waiting(self, gradients: set[int]) -> tuple[set[int], set[int]]:
        """The gradients that outlast the layer's pass, and those that are then made of them.

        A shared cast was made for the first microbatch, so the engine runs its node last of all.
        """
        record = self._record
        casts = [node for node in record.nodes if node.is_shared_cast]
        waiting = {block for node in casts for block in node.takes}
        for at in self._own - gradients:
            if record.blocks[at].born >= self._start and record.blocks[at].died == NEVER:
                waiting.add(at)
        return waiting & self._own, self._among(each for node in casts for each in node.gives)

    def _series(
        self, blocks: Iterable[int], operations: Iterable[int], lasting: Iterable[int]
    ) -> list[int]:
        """The bytes of these blocks, and of these operations' scratch, during each operation."""
        changes, lasting = [0] * (self._end + 1), set(lasting)
        for index in blocks:
            block = self._record.blocks[index]
            changes[block.born] += self._bytes[index]
            died = self._end if index in lasting else min(block.died + 1, self._end)
            changes[int(died)] -= self._bytes[index]
        series = list(itertools.accumulate(changes[:-1]))
        for at in operations:
            series[at] += self._scratch[at]
        return series

    def _pass(self, series: list[int], own: int) -> Pass:
        def peak(last: int) -> int:
            return max(0, max(series[self._start : last + 1], default=0) - own)

        def last_use(blocks: Iterable[int | None]) -> int:
            return max((self._last_use[each] for each in blocks if each is not None), default=-1)

        outputs = self._record.outputs
        saved = [each for each in self._results if self._record.blocks[each].saved]
        # One that is saved but never read is held until some node ends.
        unread = any(self._last_use[each] < self._start for each in saved)
        return Pass(
            peak(self._end),
            peak(self._end if unread else last_use(saved)),
            peak(last_use(each.gradient for each in outputs)),
        )

    def _eval_bytes(self) -> int:
        record = self._record
        last_read = {
            block: at for at in range(self._start) for block in record.operations[at].reads
        }
        changes = [0] * (self._start + 1)
        for index in self._made - self._shared:
            block = record.blocks[index]
            if block.born < self._start:
                unused = NEVER if index in self._results else min(block.unused_after, block.died)
                last = max(unused, last_read.get(index, block.born))
                changes[block.born] += self._bytes[index]
                changes[int(min(last + 1, self._start))] -= self._bytes[index]
        live = zip(itertools.accumulate(changes[:-1]), self._scratch, strict=False)
        return max(map(sum, live), default=0)

    def _among(self, blocks: Iterable[int | None]) -> set[int]:
        """Those that the layer made."""
        return {each for each in blocks if each in self._made}

    def _total(self, blocks: Iterable[Any]) -> int:
        return sum(self._bytes[each] for each in blocks)

    def _gradient_bytes(self, member: Any) -> int:
        return 0 if member.gradient is None else int(self._sizes.of(member.type).bytes)

    def _needed(self, block: int | None, kept: set[int]) -> Until:
        if block is None:
            return Until.FORWARD
        # A hook or a custom function may hold a tensor without saving it.
        if not self._record.blocks[block].saved and self._last_use[block] < self._start:
            return Until.FORWARD
        return Until.WEIGHT_GRADIENT if block in kept else Until.INPUT_GRADIENT

    def _input(self, member: Any, kept: set[int]) -> Member:
        gradient = self._sizes.of(member.gradient_type)
        return Member(
            self._sizes.of(member.type).bytes,
            self._gradient_bytes(member),
            self._needed(member.block, kept),
            strided=gradient is not None and not gradient.contiguous,
            channels_last=gradient is not None and gradient.channels_last,
        )

    def _output(self, index: int, kept: set[int]) -> Member:
        member = self._record.outputs[index]
        given = self._sizes.of(member.type)
        inputs = [each.block for each in self._inputs]
        earlier = [each.block for each in self._record.outputs[:index]]
        is_own = member.block in self._results
        repeats = is_own and member.block in earlier
        return Member(
            given.bytes,
            self._gradient_bytes(member),
            self._needed(member.block, kept) if is_own else Until.FORWARD,
            bytes=self._total([member.block]) if is_own and not repeats else 0,
            view_of_input=inputs.index(member.block) if member.block in inputs else None,
            view_of_output=earlier.index(member.block) if repeats else None,
            frees_gradient=member.gradient not in kept,
            strided=not given.contiguous,
            channels_last=given.channels_last,
        )


def _is_opaque(node: Node) -> bool:
    """PyTorch numbers the nodes that it generates. The executor can split no others."""
    return not (node.name[-1].isdigit() or node.name in _TRANSPARENT or node.name in SPLITTABLE)
