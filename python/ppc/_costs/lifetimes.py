"""Follows the storages of a layer's forward and backward pass on fake tensors, from birth to death.

The sizes stay symbolic, so one recording serves every microbatch size. `_memory` reads it.
"""

import contextlib
import functools
import gc
import math
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ppc._base.expressions import Expr
from ppc._base.modes import noting_eval_mode
from ppc._base.operators import tensors_in
from ppc._base.reshapes import Reshape
from ppc._base.spreading import LayerCall, local_of, present_spread
from ppc._costs.kernels import Kernel, Operand, formula_for

NEVER = math.inf
_aten = torch.ops.aten


@dataclass
class Block:
    """A storage. Times are the indices of operations."""

    bytes: Expr
    born: int  # -1 for one that the layer was given
    died: float = NEVER
    unused_after: float = NEVER  # when it would have died in a forward pass with no graph
    saved: bool = False
    shared: bool = False  # autocast's copy of a weight, which all microbatches use


@dataclass
class Operation:
    reads: list[int]
    makes: list[int]
    kernel: Kernel | None
    node: int | None


@dataclass
class Node:
    """Of the backward graph. It comes after all those that it leads to."""

    name: str
    edges: list[int | None]
    is_input: bool = False
    is_shared_cast: bool = False
    takes: list[int] = field(default_factory=list)
    gives: list[int | None] = field(default_factory=list)  # along each edge
    ended: int = -1


@dataclass
class Member:
    """An input or an output. Its block is None where it is a view of a weight."""

    block: int | None
    type: Operand
    gradient: int | None = None
    gradient_type: Operand | None = None


@dataclass
class Recording:
    blocks: list[Block] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Member] = field(default_factory=list)
    data: list[Member] = field(default_factory=list)
    outputs: list[Member] = field(default_factory=list)
    backward_start: int = 0
    state: list[tuple[int, bool]] = field(default_factory=list)  # bytes, and whether it is written
    outside_bytes: int = 0  # of the tensors that it reads from closures and globals
    eval_kinds: set[str] = field(default_factory=set)  # of the modules that it found in eval mode
    calls: list[LayerCall] = field(default_factory=list)
    reshapes: set[Reshape] = field(default_factory=set)
    written: set[bool] = field(default_factory=set)  # of each parameter written: whether it trains

    complete: bool = False  # whether the backward pass was followed too
    recomputing: set[int | None] = field(default_factory=set)  # nodes, as of torch.utils.checkpoint
    names: dict[Expr, str] = field(default_factory=dict)  # of PyTorch's symbols
    limits: dict[Expr, Expr] = field(default_factory=dict)  # of sizes that depend on the data
    pinned: dict[Expr, int] = field(default_factory=dict)  # sizes that the backward took as numbers


def size_expression(size: Any) -> Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _plain(value: Any) -> Any:
    """An argument in a form that holds no tensor."""
    if isinstance(value, torch.Tensor):
        value = local_of(value)
        strides = value.stride() if value.layout == torch.strided else (1,) * value.dim()
        return Operand(_plain(value.shape), _plain(strides), value.dtype)
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, torch.SymInt):
        return value.node.expr
    return value if isinstance(value, int) else None


class Recorder(TorchDispatchMode):
    """It holds no tensor of the layer's, so that each dies when a real one would."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__()
        self._weights = [each for each in weights if isinstance(each, FakeTensor)]
        self._record = Recording()
        self._spread_watch = spread.watch(weights) if (spread := present_spread()) else None
        self._index: dict[StorageWeakRef, int] = {}
        self._watches: list[Any] = []
        self._users: dict[int, int] = {}  # by block: the tensors on it that the layer's code holds
        self._casts: list[tuple[int, weakref.ref[torch.Tensor]]] = []
        self._cast_nodes: list[Any] = []
        self._input_nodes: list[Any] = []
        self._gradients: list[torch.Tensor] = []
        self._outside: dict[int, torch.Tensor] = {}  # by id
        self._node: int | None = None
        self._in_forward = True
        self._packing = False

    @contextlib.contextmanager
    def forward(self, inputs: list[torch.Tensor], data: list[torch.Tensor]) -> Iterator[None]:
        self._record.inputs, self._record.data = (
            list(map(self._given, each)) for each in (inputs, data)
        )
        self._input_nodes = [each.grad_fn for each in inputs]
        if self._spread_watch:
            self._spread_watch.forward_begins(inputs)
        # As in a step, autocast's copies of the weights outlast the layer's own region.
        torch.autocast_increment_nesting()
        try:
            saving = torch.autograd.graph.saved_tensors_hooks(self._pack, lambda tensor: tensor)
            modes = noting_eval_mode(self._record.eval_kinds)
            with _without_collector(), _real_dropout(), modes, saving, self:
                yield
            for block, reference in self._casts:
                if (cast := reference()) is not None:
                    self._record.blocks[block].shared = True
                    self._cast_nodes.append(cast.grad_fn)
        finally:
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()

    def innermost(self, backward: bool) -> contextlib.AbstractContextManager[Any]:
        """To be entered after all other modes."""
        watch = self._spread_watch
        return watch.running(backward) if watch else contextlib.nullcontext()

    def finish(
        self, outputs: list[torch.Tensor], names: Mapping[Expr, Expr], backward: bool
    ) -> Recording:
        """Runs the backward pass, and so uses up the graph."""
        record = self._record
        record.names = {theirs: ours.name for theirs, ours in names.items()}
        record.outputs = [Member(self._find(each), _plain(each)) for each in outputs]
        record.backward_start = len(record.operations)
        record.state = [
            (each.numel() * each.element_size(), not each.is_inference() and each._version > 0)
            for each in self._weights
            if not each.requires_grad and not isinstance(each.numel(), torch.SymInt)
        ]
        self._in_forward = False
        if watch := self._spread_watch:
            watch.forward_ended(outputs)
        failure = None
        try:
            with _without_collector():
                if backward:
                    self._backward(outputs)
                    record.complete = True
        except Exception as error:  # It may yet work on real tensors. Its memory is not proved.
            failure = error
        if watch:
            watch.finish(failure)
            record.calls = watch.calls
        del failure  # Its frames hold the tensors.
        record.outside_bytes = sum(e.numel() * e.element_size() for e in self._outside.values())
        self._outside.clear()
        self._watches.clear()
        self._gradients.clear()
        return record

    def _backward(self, outputs: list[torch.Tensor]) -> None:
        roots: list[Any] = []
        gradients = []
        for member, output in zip(self._record.outputs, outputs, strict=True):
            if output.requires_grad:
                roots.append(output)
                gradients.append(output.new_empty(output.shape))
                member.gradient = self._given(gradients[-1]).block
        if not roots:
            return
        shapes = roots[0].fake_mode.shape_env
        self._watch_graph([torch.autograd.graph.get_gradient_edge(each).node for each in roots])
        with (
            self._leaving_no_guards(shapes) if shapes else contextlib.nullcontext(),
            torch.autograd.set_multithreading_enabled(False),
            self,
            self.innermost(backward=True),
        ):
            torch.autograd.backward(roots, gradients)

    @contextlib.contextmanager
    def _leaving_no_guards(self, shapes: Any) -> Iterator[None]:
        """What the backward pass asks about sizes must not narrow the forward's path."""
        evaluate = shapes.evaluate_expr

        def noting(expr: Any, *arguments: Any, **keywords: Any) -> Any:
            value = evaluate(expr, *arguments, **keywords)
            if isinstance(value, sympy.Integer) and not expr.is_number:
                self._record.pinned[expr] = int(value)
            return value

        shapes.evaluate_expr = noting
        try:
            with shapes.suppress_guards():
                yield
        finally:
            del shapes.evaluate_expr

    def _watch_graph(self, roots: list[Any]) -> None:
        index: dict[Any, int] = {}
        open_nodes = list(roots)
        while open_nodes:
            node = open_nodes[-1]
            is_input = node in self._input_nodes
            nexts = [] if is_input else [each for each, _ in node.next_functions]
            if unseen := [each for each in nexts if each is not None and each not in index]:
                open_nodes += unseen
                continue
            if open_nodes.pop() in index:
                continue
            at = index[node] = len(index)
            edges = [index.get(each) for each in nexts]
            self._record.nodes.append(
                Node(type(node).__name__, edges, is_input, node in self._cast_nodes)
            )
            inputs = [i for i, each in enumerate(self._input_nodes) if each is node]
            node.register_prehook(functools.partial(self._enter, at, inputs))
            node.register_hook(functools.partial(self._leave, at))

    def _enter(self, at: int, inputs: list[int], gradients: Any) -> Any:
        node, self._node = self._record.nodes[at], at
        node.takes = self._find_all(tensors_in(gradients))
        if node.edges or gradients[0] is None:
            return None
        gradient = gradients[0]
        for index in inputs:
            self._gradients.append(gradient)
            member = self._record.inputs[index]
            member.gradient, member.gradient_type = self._find(gradient), _plain(gradient)
        if not inputs:
            if gradient.layout != torch.strided:
                raise NotImplementedError("a sparse gradient grows with each microbatch")
            # The executor adds it to the step's sum, which for 16 bits is in 32.
            total = _plain(gradient)
            total = Operand(total.shape, total.strides, torch.float32)
            widens = gradient.is_cpu and gradient.element_size() == 2
            kernel = Kernel("promoting", True, (_plain(gradient),), (total,)) if widens else None
            self._record.operations.append(Operation(node.takes, [], kernel, at))
        return (None,)

    def _leave(self, at: int, results: Any, gradients: Any) -> None:
        node, self._node = self._record.nodes[at], None
        node.gives = [None if each is None else self._find(each) for each in results]
        node.ended = self._now()

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = operation(*arguments, **(keywords or {}))
        inputs, outputs = tensors_in((arguments, keywords)), tensors_in(result)
        self._outside |= {id(each): each for each in inputs if not isinstance(each, FakeTensor)}
        if outputs and not operation.is_view:
            self._note(operation, arguments, inputs, result, outputs)
        for output in outputs if self._in_forward and not self._packing else ():
            self._follow_user(output)
        return result

    def _note(
        self,
        operation: Any,
        arguments: Any,
        inputs: list[torch.Tensor],
        result: Any,
        outputs: list[torch.Tensor],
    ) -> None:
        if not self._in_forward and torch.is_grad_enabled():
            self._record.recomputing.add(self._node)
        if operation is _aten.convolution_backward.default:
            # The split backward runs these two halves apart.
            parts = [
                ("convolution_backward_input", tensors_in(result[0])),
                ("convolution_backward_weight", tensors_in(result[1:])),
            ]
            mask = arguments[-1]
            parts = [part for part, on in zip(parts, (mask[0], any(mask[1:])), strict=True) if on]
        else:
            parts = [(formula_for(operation, inputs, outputs[0]) or "", outputs)]
        reads, known = self._find_all(inputs), set(map(storage_reference, inputs))
        for name, made in parts:
            kernel = None
            if name:
                kernel = Kernel(name, made[0].is_cpu, _plain(arguments), _plain(made))
            self._record.operations.append(Operation(reads, [], kernel, self._node))
            for tensor in made:
                if storage_reference(tensor) not in known and self._find(tensor) is None:
                    self._record.operations[-1].makes.append(self._add(tensor, self._now()))
        if torch.Tag.dynamic_output_shape in operation.tags:
            self._limit_sizes(operation, inputs, outputs)
        makes = self._record.operations[-1].makes if parts else []
        is_cast = operation is _aten._to_copy.default and self._in_forward and makes
        if is_cast and any(inputs[0] is each for each in self._weights if each.requires_grad):
            self._casts.append((makes[0], weakref.ref(result)))

    def _limit_sizes(
        self, operation: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> None:
        """A selection has no more entries than it selects from."""
        name = operation.overloadpacket.__name__
        if name == "index":
            inputs = [each for each in inputs[1:] if each.element_size() == 1]
        elif name not in ("nonzero", "masked_select") and "unique" not in name:
            return
        for size in (size_expression(size) for each in outputs for size in each.shape):
            if size.is_Symbol and size.name.startswith("u") and inputs:
                most = sympy.Max(*(size_expression(each.numel()) for each in inputs))
                self._record.limits.setdefault(size, most)

    def _now(self) -> int:
        return len(self._record.operations) - 1

    def _given(self, tensor: torch.Tensor) -> Member:
        return Member(self._add(tensor, -1), _plain(tensor))

    def _add(self, tensor: torch.Tensor, born: int) -> int:
        index = len(self._record.blocks)
        if tensor.layout != torch.strided:
            size = size_expression(tensor.numel()) * tensor.element_size()
            self._record.blocks.append(Block(size, born))
            return index
        storage = tensor.untyped_storage()
        self._record.blocks.append(Block(size_expression(storage.nbytes()), born))
        self._index[StorageWeakRef(storage)] = index
        self._watches.append(weakref.ref(storage, functools.partial(self._bury, index)))
        return index

    def _bury(self, block: int, reference: object) -> None:
        self._record.blocks[block].died = self._now()

    def _find(self, tensor: torch.Tensor) -> int | None:
        storage = storage_reference(tensor)
        return None if storage is None else self._index.get(storage)

    def _find_all(self, tensors: list[torch.Tensor]) -> list[int]:
        return [block for block in map(self._find, tensors) if block is not None]

    def _pack(self, tensor: torch.Tensor) -> torch.Tensor:
        if (block := self._find(tensor)) is not None:
            self._record.blocks[block].saved = True
        self._packing = True
        try:
            return tensor.detach()
        finally:
            self._packing = False

    def _follow_user(self, tensor: torch.Tensor) -> None:
        if (block := self._find(tensor)) is not None:
            self._users[block] = self._users.get(block, 0) + 1
            self._record.blocks[block].unused_after = NEVER
            self._watches.append(weakref.ref(tensor, functools.partial(self._lose_user, block)))

    def _lose_user(self, block: int, reference: object) -> None:
        self._users[block] -= 1
        if self._users[block] == 0:
            self._record.blocks[block].unused_after = self._now()


def storage_reference(tensor: torch.Tensor) -> StorageWeakRef | None:
    tensor = local_of(tensor)
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else None


@contextlib.contextmanager
def _real_dropout() -> Iterator[None]:
    """The version for tracing copies when it drops nothing, and keeps a smaller mask."""
    dropout = _aten.dropout.default
    kernels, dropout.py_kernels = dropout.py_kernels, {}
    dropout._dispatch_cache.clear()
    try:
        yield
    finally:
        dropout.py_kernels = kernels
        dropout._dispatch_cache.clear()


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """When it runs is a matter of chance, and all ranks must come to the same plan."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
