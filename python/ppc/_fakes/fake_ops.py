"""Makes fake tensors behave more like real ones: they check dtypes and indices, and branch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ppc._base.operators import tensors_in
from ppc._fakes.guesses import Guesser
from ppc._fakes.trials import Trial

_aten = torch.ops.aten

# Real kernels mostly want one dtype for these arguments, and fake ones mostly do not check. The
# real kernel has the last word on these rules.
_SAME_DTYPE = {
    **dict.fromkeys((_aten.mm, _aten.bmm, _aten.mv, _aten.dot), (0, 1)),
    **dict.fromkeys((_aten.addmm, _aten.addmv, _aten.addbmm, _aten.baddbmm), (0, 1, 2)),
    **dict.fromkeys((_aten.convolution, _aten._trilinear), (0, 1, 2)),
    **dict.fromkeys((_aten._prelu_kernel, _aten.binary_cross_entropy), (0, 1)),
    **dict.fromkeys((_aten.index_add, _aten.index_add_), (0, 3)),
    **dict.fromkeys((_aten.index_copy, _aten.index_copy_), (0, 3)),
    **dict.fromkeys((_aten.index_put, _aten.index_put_), (0, 2)),
    **dict.fromkeys((_aten.nll_loss_forward, _aten.nll_loss2d_forward), (0, 2)),
    _aten.grid_sampler_2d: (0, 1),
}
# These also take a 16-bit input with 32-bit weights.
_NORMS = (_aten.native_layer_norm, _aten.native_batch_norm, _aten.native_group_norm)
# The position of an argument, and the dtypes that it may have.
_REQUIRED = {
    _aten.masked_fill: (1, (torch.bool,)),
    _aten.masked_fill_: (1, (torch.bool,)),
    _aten.embedding: (1, (torch.int64, torch.int32)),
    _aten.index_select: (2, (torch.int64, torch.int32)),
    _aten.nll_loss_forward: (1, (torch.int64, torch.uint8)),
    _aten.nll_loss2d_forward: (1, (torch.int64, torch.uint8)),
}
# Their results hold just the values of their first argument.
_KEEP_VALUES = (
    *(_aten.unsqueeze, _aten.view, _aten._unsafe_view, _aten.expand, _aten.repeat),
    *(_aten.clone, _aten._to_copy, _aten.detach),
)


def _doubt_dtypes(operation: Any, arguments: Any) -> str | None:
    name = operation.__name__
    if operation in _REQUIRED:
        position, allowed = _REQUIRED[operation]
        if arguments[position].dtype not in allowed:
            return f"{name} needs {allowed[0]}, but got {arguments[position].dtype}"
    alike = [arguments[position] for position in _SAME_DTYPE.get(operation, ())]
    dtypes = [each.dtype for each in tensors_in(alike)]
    if operation in _NORMS:
        dtypes = [each.dtype for each in tensors_in(arguments)]
        if dtypes[0].itemsize == 2 and set(dtypes[1:]) == {torch.float32}:
            return None
    if len(set(dtypes)) > 1:
        return f"{name} needs one dtype, but got {', '.join(map(str, dtypes))}"
    return None


def _reads_a_truth_value(operation: Any, arguments: Any) -> bool:
    if operation is _aten._local_scalar_dense:
        return arguments[0].dtype == torch.bool and getattr(arguments[0], "constant", None) is None
    return operation in (_aten.equal, _aten.allclose)


def _lookups(operation: Any, arguments: Any) -> list[tuple[Any, int]]:
    """Each index tensor, with the axis of the first argument that it picks from."""
    if operation is _aten.embedding:
        return [(arguments[1], 0)]
    if operation in (_aten.index_select, _aten.gather):
        return [(arguments[2], arguments[1])]
    if operation in (_aten.index, _aten.index_put, _aten.index_put_):
        masks = any(each.dtype == torch.bool for each in tensors_in(arguments[1]))
        return [] if masks else [(each, axis) for axis, each in enumerate(arguments[1])]
    return []


class LikeReal(TorchDispatchMode):
    """`failure` is the latest exception of a kernel, as opposed to one of the layer's own code."""

    def __init__(self, guesser: Guesser, check: Callable[[Any, list[torch.Tensor]], None]) -> None:
        super().__init__()
        self._guesser = guesser
        self._check = check
        self._ends: dict[int, tuple[torch.Tensor, Any]] = {}  # of each arange, by id
        self.failure: Exception | None = None
        self.trial: Trial | None = None  # of the call that failed, unless its indices did

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        self._check(operation, tensors_in((arguments, keywords)))
        if operation is torch.ops.prim.device.default:  # more than half of all calls
            return operation(*arguments)
        packet = operation.overloadpacket
        if _reads_a_truth_value(packet, arguments):
            return self._guesser.answer()
        has_good_indices = False
        try:
            with self._guesser.in_kernel():
                doubt = _doubt_dtypes(packet, arguments)
                if doubt and not Trial(operation, arguments, keywords).works():
                    raise RuntimeError(doubt)
                self._check_indices(packet, arguments)
                has_good_indices = True
                result = self._run(operation, arguments, keywords or {})
        except Exception as error:
            self.failure = error
            self.trial = Trial(operation, arguments, keywords) if has_good_indices else None
            raise
        self._follow_ranges(operation, arguments, result)
        return result

    def _run(self, operation: Any, arguments: Any, keywords: Any) -> Any:
        from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode  # slow

        while True:
            try:
                return operation(*arguments, **keywords)
            except GuardOnDataDependentSymNode as error:  # as from `unbind`, for a loop over rows
                if not self._guesser.settle(error.cond):
                    raise

    def _follow_ranges(self, operation: Any, arguments: Any, result: Any) -> None:
        if operation in (_aten.arange.default, _aten.arange.start, _aten.arange.start_step):
            start, end, step = (0, arguments[0], 1) if len(arguments) == 1 else (*arguments, 1)[:3]
            if not result.is_floating_point() and step == 1 and _is_certain(end > start):
                self._ends[id(result)] = result, end
        elif operation.overloadpacket in _KEEP_VALUES and id(arguments[0]) in self._ends:
            self._ends[id(result)] = result, self._ends[id(arguments[0])][1]

    def _check_indices(self, operation: Any, arguments: Any) -> None:
        for index, axis in _lookups(operation, arguments):
            if id(index) in self._ends and index._version == 0:
                end, size = self._ends[id(index)][1], arguments[0].size(axis)
                if _is_certain(end > size):
                    raise IndexError(f"index {end - 1} is out of range for {size} entries")


def _is_certain(condition: Any) -> bool:
    """False where it depends on the data. Otherwise it becomes a condition of the path."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return bool(guard_or_false(condition))
