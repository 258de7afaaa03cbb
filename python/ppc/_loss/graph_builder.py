"""Records what a loss does to fake tensors as a graph, with every mean spelled out as a sum."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from ppc._base.errors import Location
from ppc._base.expressions import Expr
from ppc._base.operators import tensors_in
from ppc._fakes.guesses import Guesser
from ppc._loss.calls import calling_frame, storage_of
from ppc._loss.graph import Node, Source
from ppc._loss.rows import RESHAPES

_aten = torch.ops.aten
_NO_REDUCTION, _MEAN = 0, 1  # the values of a loss's `reduction`
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NLL = (_aten.nll_loss_forward, _aten.nll_loss2d_forward)

Outside = Callable[[torch.Tensor], tuple[Any, Callable[[], torch.Tensor] | None]]


class Script(Guesser):
    """Answers the loss's questions about its data as given, and then with false."""

    def __init__(self, answers: tuple[bool, ...] = ()) -> None:
        super().__init__()
        self.asked: list[tuple[Any, bool]] = []  # a node, an expression, or None if unknown
        self.in_loss = False
        self._given = answers

    def answer(self, question: Any = None) -> bool:
        if not self.in_loss:
            return super().answer()
        for earlier, answer in self.asked:
            if question is not None and earlier == question:
                return answer
        answer = len(self.asked) < len(self._given) and self._given[len(self.asked)]
        self.asked.append((question, answer))
        return answer


class Recorder(TorchDispatchMode):
    """`outside` gives the identity of a tensor that no operation made, and a way to fetch it."""

    def __init__(self, dims: Mapping[Expr, Expr], outside: Outside, script: Script) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.read: dict[Expr, Node] = {}  # the tensors behind the symbols that come from data
        self.part_of = ""
        self._dims = dims
        self._outside = outside
        self._script = script
        self._by_tensor: dict[int, tuple[Node, torch.Tensor]] = {}
        self._last_write: dict[StorageWeakRef, Node] = {}
        self._outside_memory: list[StorageWeakRef] = []
        self._with_gradients = True

    def begin_call(self, name: str) -> None:
        """Inside an operation, gradients may be off for reasons of PyTorch's own."""
        self.part_of, self._with_gradients = name, torch.is_grad_enabled()

    def add(self, tensor: torch.Tensor, operation: Any, *arguments: Any, **keywords: Any) -> Node:
        frame = calling_frame()
        node = Node(
            operation,
            arguments,
            keywords,
            shape=tuple(sympy.sympify(self.expression(size)) for size in tensor.shape),
            dtype=tensor.dtype,
            position=len(self.nodes),
            location=Location("loss_fn", frame.f_code.co_filename, frame.f_lineno)
            if frame
            else None,
            in_layers=not self._script.in_loss,
            with_gradients=self._with_gradients,
            part_of=self.part_of,
        )
        self.nodes.append(node)
        self._by_tensor[tensor._cdata] = node, tensor
        return node

    def node_of(self, tensor: torch.Tensor) -> Node:
        if tensor._cdata not in self._by_tensor:
            identity, fetch = self._outside(tensor)
            self._outside_memory.append(storage_of(tensor))
            self.add(
                tensor, Source.OUTSIDE, fetch if self._script.in_loss else None, identity=identity
            )
        node = self._by_tensor[tensor._cdata][0]
        write = self._last_write.get(storage_of(tensor))
        if write is not None and write.position > node.position:
            return self.add(tensor, Source.WRITTEN, node, write)
        return node

    @property
    def wrote_outside(self) -> bool:
        """To a tensor that no operation made."""
        return any(each in self._last_write for each in self._outside_memory)

    def expression(self, value: Any) -> Any:
        """A symbolic number in plain SymPy, over the model's own symbols."""
        if isinstance(value, _SYMBOLIC):
            value = value.node.expr
        if not isinstance(value, sympy.Basic):
            return value
        plain = {"ToFloat": lambda x: x, "FloatTrueDiv": _quotient, "IntTrueDiv": _quotient}
        return value.xreplace(self._dims).replace(
            lambda part: type(part).__name__ in plain,
            lambda part: plain[type(part).__name__](*part.args),  # type: ignore[operator]
        )

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, packet = keywords or {}, operation.overloadpacket
        names = [each.name for each in operation._schema.arguments]
        given = dict(zip(names, arguments, strict=False)) | keywords
        reduces = "reduction" in names and given.get("reduction", _MEAN) != _NO_REDUCTION
        with torch._C.DisableTorchFunction():
            if packet is _aten.mean or (reduces and operation.namespace == "aten"):
                with self:
                    return self._loss(operation, given) if reduces else self._mean(given)
            if packet is _aten._local_scalar_dense:
                return self._read_value(arguments[0])
            if packet in (_aten.equal, _aten.allclose):
                return self._script.answer()
            if packet is _aten.lift_fresh and not isinstance(arguments[0], FakeTensor):
                return self._literal(arguments[0])
            return self._record(operation, arguments, keywords)

    def _record(self, operation: Any, arguments: Any, keywords: Any) -> Any:
        recorded, named = tree_map(self._argument, (tuple(arguments), keywords))
        with self._script.in_kernel():
            result = operation(*arguments, **keywords)
        tensors = tensors_in(result)
        if operation.overloadpacket in (_aten.index, _aten.masked_select, _aten.nonzero):
            self._count_selected(operation.overloadpacket, arguments, result)
        for index, tensor in enumerate(tensors):
            node = self.add(tensor, operation)
            node.arguments, node.keywords = recorded, named
            node.index = None if result is tensor else index
            if operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags:
                self._last_write[storage_of(tensor)] = node
        return result

    def _argument(self, value: Any) -> Any:
        return self.node_of(value) if isinstance(value, torch.Tensor) else self.expression(value)

    def _literal(self, real: torch.Tensor) -> torch.Tensor:
        """As in `torch.tensor(len(y))` or `scores[range(len(y)), y]`, whose values must be seen."""
        result = _aten.lift_fresh.default(real)
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            if real.numel() == 1:
                shape, value = list(real.shape), real.item()
                self.add(result, _aten.full.default, shape, value, dtype=real.dtype)
            elif real.dtype == torch.int64 and real.tolist() == list(range(real.numel())):
                self.add(result, _aten.arange.default, real.numel(), device=real.device)
            else:
                values, copy = repr(real.tolist()), real.clone()
                self.add(result, Source.OUTSIDE, lambda: copy, identity=values)
        return result

    def _read_value(self, tensor: torch.Tensor) -> Any:
        node = self.node_of(tensor)
        if tensor.dtype == torch.bool and getattr(tensor, "constant", None) is None:
            return self._script.answer(node)
        value = _aten._local_scalar_dense.default(tensor)
        if isinstance(value, _SYMBOLIC):
            self.read.setdefault(value.node.expr, node)
        return value

    def _count_selected(self, packet: Any, arguments: Any, result: torch.Tensor) -> None:
        """The size of what a mask selects is the sum of that mask."""
        sizes = [sympy.sympify(self.expression(size)) for size in result.shape]
        symbols = set().union(*(each.free_symbols for each in sizes))
        unknown = symbols - self.read.keys() - set(self._dims.values())
        masks = [each for each in tensors_in(arguments[1:]) if each.dtype == torch.bool]
        masks = [arguments[0]] if packet is _aten.nonzero else masks
        if len(unknown) == 1 and len(masks) == 1:
            with self:
                mask = masks[0] if masks[0].dtype == torch.bool else masks[0] != 0
                if packet is _aten.masked_select:
                    mask = mask & torch.ones_like(arguments[0], dtype=torch.bool)
                count = mask.sum()
            self.read[unknown.pop()] = self.node_of(count)

    def _mean(self, given: dict[str, Any]) -> torch.Tensor:
        tensor, axes = given["self"], given.get("dim")
        count = math.prod(tensor.shape[axis] for axis in axes) if axes and tensor.dim() else None
        total = tensor.sum(axes, given.get("keepdim", False), dtype=given.get("dtype"))
        return self._divide(total, tensor.numel() if count is None else count)

    def _divide(self, total: torch.Tensor, count: Any) -> torch.Tensor:
        mean: torch.Tensor = total / count
        self.node_of(mean).is_mean = True
        return mean

    def _loss(self, operation: Any, given: dict[str, Any]) -> Any:
        result = operation(**given | {"reduction": _NO_REDUCTION})
        losses, *rest = tensors_in(result)
        if given.get("reduction", _MEAN) != _MEAN:
            loss = losses.sum()
        elif operation.overloadpacket in _NLL:
            loss = self._divide(losses.sum(), self._weight_of_labels(given))
        else:
            loss = self._mean({"self": losses})
        return (loss, *rest) if rest else loss

    def _weight_of_labels(self, given: dict[str, Any]) -> Any:
        labels, ignored, weights = given["target"], given["ignore_index"], given["weight"]
        if weights is None and ignored < 0 and _is_index(self.node_of(labels)):
            return labels.numel()
        counted = labels != ignored
        if weights is None:
            return counted.sum()
        return (weights[_aten._to_copy(labels * counted, dtype=torch.int64)] * counted).sum()


def _is_index(node: Node) -> bool:
    """As labels that the model has predicted are. None of them is negative."""
    while node.name in (*RESHAPES, "clone", "detach"):
        node = node.arguments[0]
    return node.name in ("argmax", "argmin") or (node.name in ("max", "topk") and node.index == 1)


def _quotient(x: Expr, y: Expr) -> Expr:
    return x / y
