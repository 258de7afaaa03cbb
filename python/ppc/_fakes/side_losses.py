"""Finds a gradient that a backward pass adds of its own, as a way to train on a side loss.

A microbatch's share of the batch, and the loss scale, reach a layer only in its incoming gradient.
So every gradient that it gives must vanish when that one does.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ppc._base.errors import Error, Location, bad_input
from ppc._base.layers import Layer
from ppc._base.operators import by_name, reads_only_the_type, tensors_in, written_by
from ppc._base.spreading import SPLITTABLE
from ppc._fakes.labels import storage_of

# The result of each of these vanishes only if all its terms do, and a term if any factor does.
_SUMS: dict[str, tuple[tuple[str, ...], ...]] = {
    **dict.fromkeys(("add", "sub", "rsub"), (("self",), ("other", "alpha"))),
    "addmm": (("self", "beta"), ("mat1", "mat2", "alpha")),
    **dict.fromkeys(("baddbmm", "addbmm"), (("self", "beta"), ("batch1", "batch2", "alpha"))),
    "addcmul": (("self",), ("tensor1", "tensor2", "value")),
    "addcdiv": (("self",), ("tensor1", "value")),
    **dict.fromkeys(("masked_fill", "index_fill"), (("self",), ("value",))),
    **dict.fromkeys(("index_add", "index_copy"), (("self",), ("source",))),
    **dict.fromkeys(("scatter", "scatter_add"), (("self",), ("src", "value"))),
    **dict.fromkeys(("slice_scatter", "select_scatter"), (("self",), ("src",))),
    "where": (("self",), ("other",)),
    "lerp": (("self",), ("end", "weight")),
    "index_put": (("self",), ("values",)),
    **dict.fromkeys(("cat", "stack"), (("tensors",),)),
    "copy": (("src",),),
    "fill": (("value",),),
    **dict.fromkeys(("full", "full_like", "new_full"), (("fill_value",),)),
    "scalar_tensor": (("s",),),
    "mul": (("self", "other"),),
}


def graph_of(outputs: list[torch.Tensor]) -> list[Any]:
    nodes: dict[Any, None] = {}
    open_nodes: list[Any] = [each.grad_fn for each in outputs]
    while open_nodes:
        if (node := open_nodes.pop()) is not None and node not in nodes:
            nodes[node] = None
            open_nodes += [each for each, _ in node.next_functions]
    return list(nodes)


def _is_zero(tensor: torch.Tensor) -> bool:
    with _disable_current_modes():
        return not (isinstance(tensor, FakeTensor) or tensor.any())


class Backward(TorchDispatchMode):
    """Runs the backward pass on fake tensors, and follows which of them vanish."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self._layer = layer
        self._vanishing: dict[int, torch.Tensor] = {}  # by storage
        self._unsure = False  # The code looked at its gradient, as in `if gradient != 1:`.
        self._waiting: dict[Any, None] = {}  # the custom functions that have not run
        self.fault: Error | None = None

    def run(self, outputs: list[torch.Tensor], leaves: list[torch.Tensor], hooked: bool) -> None:
        outputs = [each for each in outputs if each.requires_grad]
        nodes = graph_of(outputs)
        if not (hooked or any(isinstance(each, BackwardCFunction) for each in nodes)):
            return
        if not all(isinstance(n.variable, FakeTensor) for n in nodes if hasattr(n, "variable")):
            return  # It would reach the user's own tensors.
        for node in nodes:
            node.register_hook(self._after)
            if isinstance(node, BackwardCFunction):
                self._waiting[node] = None
        with self, self._guarded(), torch.autograd.set_multithreading_enabled(False):
            with suppress(Exception):  # A hook or a kernel needs data.
                torch.autograd.backward(outputs, [self._incoming(each) for each in outputs])
            for node in list(self._waiting):
                with torch.no_grad():
                    node.apply(*map(self._incoming, node._input_metadata))
        if not all(self._vanishes(each.grad) for each in leaves):
            self._refuse("its backward pass")

    def _incoming(self, like: Any) -> torch.Tensor:
        return torch.zeros(tuple(like.shape), dtype=like.dtype, device=like.device)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        nodes = list(self._waiting)
        for node in nodes:
            node.apply = partial(self._custom, node)
        try:
            yield
        finally:
            for node in nodes:
                del node.apply

    def _custom(self, node: Any, *incoming: Any) -> Any:
        del self._waiting[node]
        self._unsure = False
        try:
            result = type(node).apply(node, *incoming)
        except Exception:  # It needs data, which must not hide what the others do.
            return (None,) * len(node.needs_input_grad)
        given = result if isinstance(result, tuple) else (result,)
        used = [each for each, need in zip(given, node.needs_input_grad, strict=False) if need]
        is_linear = self._unsure or node.name() in SPLITTABLE
        if not (is_linear or all(map(self._vanishes, used))) and self._vanishes(incoming):
            function = node._forward_cls
            self._refuse(f"`{function.__name__}.backward`", function.backward)
        return result

    def _after(self, given: Any, incoming: Any) -> None:
        if not (self._unsure or self._vanishes(incoming)):
            self._refuse("a hook")
        self._unsure = False
        self._note(tensors_in(given), True)  # PyTorch's formulas are linear, and others checked.

    def _refuse(self, what: str, function: Any = None) -> None:
        layer = self._layer
        code = getattr(function, "__code__", None)
        container = layer.location
        self.fault = self.fault or bad_input(
            f"in {layer.title}, {what} gives a gradient that does not vanish with the incoming "
            "one, so it would get neither the microbatch's share of the batch nor the loss scale",
            "if it trains on a side loss, return that loss beside the output, have each later "
            "layer pass it on, and add it in loss_fn; if it is the loss, multiply by the incoming "
            "gradient",
            Location(container.label, code.co_filename, code.co_firstlineno) if code else container,
        )

    def _vanishes(self, value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return storage_of(value) in self._vanishing
        if isinstance(value, list | tuple):
            return all(map(self._vanishes, value))
        return not isinstance(value, int | float) or value == 0

    def _note(self, tensors: list[torch.Tensor], vanishes: bool) -> None:
        for each in tensors:
            if vanishes:
                self._vanishing[storage_of(each)] = each
            else:
                self._vanishing.pop(storage_of(each), None)

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if operation.namespace == "prim":
            return operation(*arguments, **keywords)
        operands = tensors_in((arguments, keywords))
        if any(each.requires_grad and not isinstance(each, FakeTensor) for each in operands):
            raise RuntimeError("the gradient would reach one of the user's own tensors")
        result = operation(*arguments, **keywords)
        named = by_name(operation, arguments, keywords)
        outputs = tensors_in(result) + written_by(operation, named)
        if not outputs and any(map(self._vanishes, operands)):
            self._unsure = True
        if operation is torch.ops.aten.lift_fresh.default:  # a number, as in `gradient[0] = 0`
            self._note(outputs, _is_zero(operands[0]))
        elif not operation.is_view:
            self._note(outputs, self._result_vanishes(operation, named, operands))
        return result

    def _result_vanishes(self, operation: Any, named: dict[str, Any], operands: Any) -> bool:
        """An operation that is not known counts as a product, so that it raises no false alarm."""
        name = operation.overloadpacket.__name__.rstrip("_")
        if name in _SUMS:
            terms = [[named[each] for each in term if each in named] for term in _SUMS[name]]
            return all(any(map(self._vanishes, factors)) for factors in terms)
        if "zero" in name.replace("nonzero", "") or "empty" in name:
            return True
        return not reads_only_the_type(operation) and any(map(self._vanishes, operands))
