"""Makes fake tensors behave more like real ones: they refuse mixed dtypes, and allow branches."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ppc._costs import tensors_in

_aten = torch.ops.aten

# Real kernels want one dtype for these leading arguments. Most fake ones do not check.
_SAME_DTYPE = {
    _aten.mm: 2,
    _aten.bmm: 2,
    _aten.mv: 2,
    _aten.dot: 2,
    _aten.addmm: 3,
    _aten.addmv: 3,
    _aten.addbmm: 3,
    _aten.baddbmm: 3,
    _aten.convolution: 3,
    _aten._trilinear: 3,
    _aten._prelu_kernel: 2,
    _aten.binary_cross_entropy: 2,
    _aten.grid_sampler_2d: 2,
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
_MOST_GUESSES = 64


def _check_dtypes(operation: Any, arguments: Any) -> None:
    name = operation.__name__
    if operation in _REQUIRED:
        position, allowed = _REQUIRED[operation]
        if arguments[position].dtype not in allowed:
            raise RuntimeError(f"{name} needs {allowed[0]}, but got {arguments[position].dtype}")
    dtypes = [each.dtype for each in tensors_in(arguments[: _SAME_DTYPE.get(operation, 0)])]
    if operation in _NORMS:
        dtypes = [each.dtype for each in tensors_in(arguments)]
        if dtypes[0].itemsize == 2 and set(dtypes[1:]) == {torch.float32}:
            return
    if len(set(dtypes)) > 1:
        raise RuntimeError(f"{name} needs one dtype, but got {', '.join(map(str, dtypes))}")


def _reads_a_truth_value(operation: Any, arguments: Any) -> bool:
    if operation is _aten._local_scalar_dense:
        return arguments[0].dtype == torch.bool and getattr(arguments[0], "constant", None) is None
    return operation in (_aten.equal, _aten.allclose)


class LikeReal(TorchDispatchMode):
    """Answers `guess` wherever the code asks about the data, as in `if mask.any():`."""

    def __init__(self, guess: bool) -> None:
        super().__init__()
        self._guess = guess
        self.guesses = 0

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if _reads_a_truth_value(operation.overloadpacket, arguments):
            self.guesses += 1
            # In the end the answer alternates, so that a loop on the data stops.
            return self._guess if self.guesses <= _MOST_GUESSES else self.guesses % 2 == 0
        _check_dtypes(operation.overloadpacket, arguments)
        return operation(*arguments, **(keywords or {}))
