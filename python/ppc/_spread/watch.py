"""Notes the collectives of a layer's passes, and finds the sums that its plan has left out.

The ranks of a tensor group hold the same inputs, outputs and uncut weights. A tensor *varies* if it
comes from a cut weight with no sum or gather since. One that varies where all ranks should agree
would train each of them on a part of the truth.
"""

import inspect
import itertools
import os
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

from ppc._base.errors import Error, bad_input, fault
from ppc._base.operators import by_name, reads_only_the_type, tensors_in, written_by
from ppc._base.reshapes import Reshape, present_size
from ppc._base.spreading import HELD, Handover, LayerCall, is_dtensor
from ppc._costs.costs import size_expression
from ppc._costs.lifetimes import storage_reference
from ppc._spread.cut_axes import CutAxes, Outcome
from ppc._spread.groups import flat
from ppc._spread.links import calling_line

_FUNCTIONAL = {
    "all_reduce": "ALL_REDUCE",
    "all_gather_into_tensor": "ALL_GATHER",
    "reduce_scatter_tensor": "REDUCE_SCATTER",
    "all_to_all_single": "ALL_TO_ALL",
    "broadcast": "BROADCAST",
}
_PAIR_IT = (
    "follow each module that is cut by columns with one that is cut by rows, or gather its output"
)


_SUM_ONCE = (
    'take "replicated_with_grad_allreduce" off modules that see whole activations; sum a layer\'s '
    "own parts with DTensor.from_local(part, mesh, [Partial()]).full_tensor()"
)
_GATHER_IT = (
    'gather it first, as "colwise_gather_output" does, or leave that module out of tp_plan; if the '
    "axis is the sequence, leave out sequence_parallel"
)
_SLICING = {getattr(torch.ops.aten, x) for x in ("slice", "split", "split_with_sizes", "select")}


def _is_in_dtensor() -> bool:
    frames = itertools.islice(traceback.walk_stack(inspect.currentframe()), 12)
    return any(os.path.join("distributed", "tensor") in x.f_code.co_filename for x, _ in frames)


class Watch(TorchDispatchMode):
    """As the innermost mode, it has the others see a DTensor's operations as local ones."""

    def __init__(
        self,
        weights: list[Tensor],
        group_of: Callable[[str], str | None],
        members: int,
        handover: Handover,
        whole_reshapes: Set[Reshape],
    ) -> None:
        super().__init__()
        self.calls: list[LayerCall] = []
        self.is_running = False
        self._group_of = group_of
        self._members, self._handover = members, handover
        self._axes = CutAxes(members, whole_reshapes, self._varies)
        self._shares: Any = WeakTensorKeyDictionary()  # of whole tensors, with where they start
        self._shares_read: dict[object, set[int]] = defaultdict(set)  # the starts, by storage
        self._held = [(each, vars(each)[HELD]) for each in weights if HELD in vars(each)]
        self._varying = {storage_reference(each) for each, held in self._held if held.is_cut}
        self._inputs: list[Tensor] = []
        self._backward = False
        self._hooks: list[Any] = []
        self._faults: list[Error] = []

    @contextmanager
    def running(self, backward: bool) -> Iterator[None]:
        self._backward, self.is_running = backward, True
        try:
            with self:
                yield
        finally:
            self.is_running = False

    def note(self, group: str, kind: str, given: Tensor, result: Tensor, root: int | None) -> None:
        line = calling_line()
        name = f"{os.path.basename(line.file)}:{line.line}" if line else ""
        size = size_expression(given.numel())
        elements, usual = (None, size) if kind == "ALL_TO_ALL" else (size, None)
        self.calls.append(
            LayerCall(
                name, kind, group, given.dtype, elements, self._backward, root, usual_elements=usual
            )
        )
        if group != "tensor":
            return
        is_sum = kind in ("ALL_REDUCE", "REDUCE_SCATTER") and given.is_floating_point()
        if self._backward and is_sum and not (self._varies(given) or self._may_cut_by_hand()):
            self._fail(
                "the backward pass sums a gradient over the tensor group that each rank has whole "
                "already, which would multiply it",
                _SUM_ONCE,
            )
        self._set(result, kind in ("REDUCE_SCATTER", "ALL_TO_ALL"))
        self._axes.settle(result)

    def note_part(self, tensor: Tensor, axis: int | None) -> None:
        """Each rank has another. `axis` is the one that is cut, counted from the last."""
        self._set(tensor, True)
        if axis is not None:
            self._axes.note(tensor, axis)

    def forward_begins(self, inputs: list[Tensor]) -> None:
        self._inputs = inputs
        for index, axis in self._handover.arriving:
            self.note_part(inputs[index], axis)

    def forward_ended(self, outputs: list[Tensor]) -> None:
        parts = {index: each for index, each in enumerate(outputs) if self._varies(each)}
        self._handover.leaving = tuple((at, self._axes.axis_of(x)) for at, x in parts.items())
        for output in parts.values():
            if not self._handover.may_be_cut or output.dim() < 2:
                self._refuse("an output differs", _PAIR_IT)
            elif output.requires_grad:
                self._hooks.append(output.register_hook(lambda each: self._set(each, True)))
        for index in set(range(len(self._inputs))) - dict(self._handover.arriving).keys():
            self._check_gradient(self._inputs[index], "an input", _PAIR_IT)
        for tensor, held in self._held:
            if not held.is_cut:
                remedy = 'give its module the style "replicated_with_grad_allreduce"'
                self._check_gradient(tensor, f"`{held.name}`", remedy)

    def finish(self, error: Exception | None) -> None:
        for hook in self._hooks:
            hook.remove()
        if isinstance(error, Error):
            raise error
        if error is not None:
            raise bad_input(
                "the backward pass fails on tensors with no values, so its collectives cannot be "
                f"read: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}",
                "keep code that needs values out of it, under `if not ppc.is_capturing():`",
            ) from error
        if self._faults:
            raise self._faults[0]

    def _check_gradient(self, tensor: Tensor, what: str, remedy: str) -> None:
        def check(gradient: Tensor | None) -> None:
            if gradient is not None and self._varies(gradient):
                self._refuse(f"the gradient of {what} differs", remedy)

        if tensor.requires_grad:
            self._hooks.append(tensor.register_hook(check))

    def _refuse(self, what: str, remedy: str) -> None:
        message = f"{what} between the ranks of the tensor group, and nothing sums or gathers it"
        self._fail(message, f"in tp_plan, {remedy}")

    def _fail(self, message: str, remedy: str, code: str = "gradient-mismatch") -> None:
        self._faults.append(fault(code, message, remedy, *filter(None, [calling_line()])))

    def _varies(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and storage_reference(tensor) in self._varying

    def _set(self, tensor: Tensor, varies: bool) -> None:
        (self._varying.add if varies else self._varying.discard)(storage_reference(tensor))

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        operands = tensors_in((arguments, keywords))
        if any(map(is_dtensor, operands)):
            return NotImplemented
        result = operation(*arguments, **keywords)
        if operation.namespace == "_c10d_functional" and self._note_functional(
            operation, arguments, result
        ):
            return result
        if not self._backward:
            self._note_shares(operation, operands, tensors_in(result))
        if not any(map(self._varies, operands)):
            return result
        if not reads_only_the_type(operation):
            named, results = by_name(operation, arguments, keywords), tensors_in(result)
            for each in results + written_by(operation, named):
                self._set(each, True)
            if results and not self._backward:
                self._follow_axes(operation, named, operands, results)
        return result

    def _follow_axes(
        self, operation: Any, named: dict[str, Any], operands: list[Tensor], results: list[Tensor]
    ) -> None:
        outcome = self._axes.follow(operation, named, operands, results)
        if outcome is Outcome.OTHER_PARTS:
            self._fail(
                "a reshape gives each rank of the tensor group smaller parts than the whole layer "
                "has, and not fewer, so it would compute something else",
                "fix the size of the parts and not their number, as in view(b, s, -1, head_size)",
                "shape-mismatch",
            )
        elif outcome:
            self._fail(
                f"`{operation.overloadpacket.__name__}` mixes values along an axis of which each "
                "rank of the tensor group has only a part",
                _GATHER_IT,
            )

    def _note_shares(self, operation: Any, operands: list[Tensor], results: list[Tensor]) -> None:
        for each in (x for x in operands if x in self._shares):
            self._shares_read[storage_reference(each)].add(self._shares[each])
        if operation.overloadpacket not in _SLICING or self._varies(whole := operands[0]):
            return
        count = present_size(whole.numel()) if whole.requires_grad and not _is_in_dtensor() else -1
        for part in (x for x in results if present_size(x.numel()) * self._members == count):
            self._shares[part] = present_size(part.storage_offset())

    def _may_cut_by_hand(self) -> bool:
        """Whether it reads only one rank's share of a tensor, and so perhaps its own rank's."""
        return any(len(starts) == 1 for starts in self._shares_read.values())

    # With real tensors, the operator has called the group, which has noted it.
    def _note_functional(self, operation: Any, arguments: Any, result: Any) -> bool:
        kind = _FUNCTIONAL.get(operation.overloadpacket.__name__.rstrip("_"))
        if kind and isinstance(arguments[0], FakeTensor):
            name = getattr(arguments[-1], "group_name", arguments[-1])
            if group := self._group_of(name):
                root = arguments[1] if kind == "BROADCAST" else None
                self.note(group, kind, flat(arguments[0]), result, root)
        return kind is not None
