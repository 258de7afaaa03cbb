"""What kernels allocate beyond the results that their fake versions show.

The figures for the CPU follow its allocator's records, for one thread. They do not ask which
processor this is, since all ranks must come to the same plan.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ppc._costs.convolutions import Convolution


@dataclass(frozen=True)
class Operand:
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype

    @property
    def elements(self) -> int:
        return int(math.prod(self.shape))

    @property
    def bytes(self) -> int:
        return self.elements * int(self.dtype.itemsize)

    def lies_in_order(self, axes: list[int]) -> bool:
        """Whether it is dense, with these axes from the outermost to the innermost."""
        expected = 1
        for axis in reversed(axes):
            if self.shape[axis] != 1 and self.strides[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True

    @property
    def contiguous(self) -> bool:
        return self.lies_in_order(list(range(len(self.shape))))

    @property
    def channels_last(self) -> bool:
        axes = [0, *range(2, len(self.shape)), 1]
        return len(self.shape) in (4, 5) and not self.contiguous and self.lies_in_order(axes)


@dataclass(frozen=True)
class Kernel:
    """One call. Its tensors are `Operand`s, and the numbers that no formula reads are None."""

    name: str
    on_cpu: bool
    arguments: tuple[Any, ...]
    results: tuple[Operand, ...]

    @property
    def inputs(self) -> list[Operand]:
        return [each for each in self.arguments if isinstance(each, Operand)]

    def scratch_bytes(self) -> int:
        """The most that it holds at once, beyond its inputs and results."""
        return max(0, _FORMULAS.get(self.name, _unknown)(self))

    def storage_bytes(self) -> int:
        """Of its result, which for these losses is the first of all the elements' losses."""
        return max(each.bytes for each in self.inputs) if self.name in _KEEP_ALL_LOSSES else 0


def formula_for(operation: Any, inputs: list[torch.Tensor], result: torch.Tensor) -> str | None:
    """The name for its `Kernel`, or None if it allocates nothing but its results."""
    name: str = operation.overloadpacket.__name__.removesuffix("_")
    if name in _FORMULAS:
        return name
    if torch.Tag.pointwise in operation.tags or name in _ELEMENTWISE:
        dtypes = {each.dtype for each in inputs if each.dim()}
        mixed = len(dtypes | {result.dtype} - {torch.bool}) > 1
        return "promoting" if mixed and result.is_cpu and name not in _TAKE_MASKS else None
    return None if name in _PLAIN or name.startswith(("new_", "empty")) else name


def _unknown(kernel: Kernel) -> int:
    """Room for a copy of everything."""
    return sum(each.bytes for each in (*kernel.inputs, *kernel.results))


def _copies(kernel: Kernel) -> int:
    """It works on contiguous tensors."""
    return sum(each.bytes for each in kernel.inputs if not (each.contiguous or each.channels_last))


def _promoting(kernel: Kernel) -> int:
    """The CPU first converts the operands to their common type."""
    common = kernel.results[0].dtype
    for each in kernel.inputs:
        common = torch.promote_types(common, each.dtype) if each.shape else common
    tensors = (*kernel.inputs, *kernel.results)
    return int(common.itemsize) * sum(each.elements for each in tensors if each.dtype != common)


def _reduction(kernel: Kernel) -> int:
    given, result = kernel.inputs[0], kernel.results[0]
    # A sum is made in 32 bits too, unless its axes lie together in memory.
    axes = sorted(each % len(given.shape) for each in _summed_axes(kernel))
    apart = len(axes) > 1 and not (given.contiguous and axes[-1] - axes[0] < len(axes))
    if (kernel.name == "mean" or apart) and result.dtype.itemsize == 2 and kernel.on_cpu:
        return 4 * (given.elements + result.elements)
    return given.elements * result.dtype.itemsize if given.dtype != result.dtype else 0


def _summed_axes(kernel: Kernel) -> Iterable[int]:
    given, axes, *_ = *kernel.arguments, None
    return (axes or range(len(given.shape))) if kernel.name == "sum" and given.shape else ()


def _product(kernel: Kernel) -> int:
    """A factor needs rows or columns that are dense. The CPU sums bfloat16 in 32 bits."""
    factors = kernel.inputs[:2] if kernel.name == "_grouped_mm" else kernel.inputs[-2:]
    result = kernel.results[0]
    copies = sum(
        each.bytes for each in factors if 1 not in each.strides[-2:] or 0 in each.strides[-2:]
    )
    wide = kernel.on_cpu and result.dtype == torch.bfloat16
    return copies + (4 * math.prod(result.shape[-2:]) + 256 if wide else 0)


def _losses(copies: int) -> Callable[[Kernel], int]:
    return lambda kernel: copies * max(each.bytes for each in kernel.inputs) + _promoting(kernel)


def _attention(kernel: Kernel) -> int:
    """The CPU's fused attention works on tiles of up to 256 queries and 512 keys."""
    backward = kernel.name.endswith("backward")
    query, key = kernel.inputs[1:3] if backward else kernel.inputs[:2]
    rows = 256 if query.shape[-2] >= 768 else 64 if query.shape[-2] >= 192 else 32
    tile = min(rows, query.shape[-2]) * (min(512, key.shape[-2]) + query.shape[-1] + 2)
    width = max(4, query.dtype.itemsize) + (6 if query.dtype.itemsize == 2 else 0)
    return int(2 * tile * width + query.bytes if backward else tile * width)


def _convolution(kernel: Kernel) -> int:
    if not kernel.on_cpu:
        return _copies(kernel)
    results = sum(each.bytes for each in kernel.results)
    return Convolution.of(kernel).peak_bytes() + _copies(kernel) - results


_KEEP_ALL_LOSSES = {"mse_loss", "smooth_l1_loss", "binary_cross_entropy", "soft_margin_loss"}

_FORMULAS: dict[str, Callable[[Kernel], int]] = {
    "promoting": _promoting,
    **dict.fromkeys(("sum", "mean", "cumsum", "linalg_vector_norm"), _reduction),
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "_grouped_mm"), _product),
    **dict.fromkeys(
        ("convolution", "convolution_backward_input", "convolution_backward_weight"), _convolution
    ),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss", "logsumexp"), _losses(1)),
    **dict.fromkeys(("binary_cross_entropy", "soft_margin_loss"), _losses(0)),
    **dict.fromkeys(("binary_cross_entropy_with_logits", "soft_margin_loss_backward"), _losses(2)),
    **dict.fromkeys(
        (
            *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
            *("native_layer_norm", "native_group_norm", "native_group_norm_backward"),
            *("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"),
            *("_native_batch_norm_legit_no_training", "cudnn_batch_norm"),
            *("cudnn_batch_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward"),
            *("nll_loss_forward", "nll_loss2d_forward", "embedding_dense_backward"),
            *("max_pool2d_with_indices", "max_pool2d_with_indices_backward"),
            *("avg_pool2d", "avg_pool2d_backward"),
            *("_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward"),
        ),
        _copies,
    ),
    "native_layer_norm_backward": lambda k: _copies(k) + 8 * k.inputs[0].shape[-1],
    "native_batch_norm_backward": lambda k: _copies(k) + (k.inputs[0].bytes if k.on_cpu else 0),
    "_safe_softmax": lambda k: _copies(k) + k.inputs[0].elements * 9 // 8,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention,
}

# Pointwise, though PyTorch does not tag them so.
_ELEMENTWISE = {
    *("gelu", "gelu_backward", "silu", "silu_backward", "mish", "mish_backward", "softplus"),
    *("softplus_backward", "leaky_relu", "leaky_relu_backward", "elu", "elu_backward", "hardtanh"),
    *("hardtanh_backward", "hardswish", "hardswish_backward", "hardsigmoid", "threshold"),
    *("hardsigmoid_backward", "threshold_backward", "_prelu_kernel", "_prelu_kernel_backward"),
    *("mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward", "floor_divide"),
    "binary_cross_entropy_backward",
}
_TAKE_MASKS = {"where", "masked_fill", "native_dropout_backward"}
_PLAIN = {
    *("_to_copy", "copy", "clone", "_unsafe_view", "lift_fresh_copy", "cat", "stack", "repeat"),
    *("zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "scalar_tensor", "arange"),
    *("fill", "zero", "rand", "randn", "rand_like", "randn_like", "normal", "uniform", "bernoulli"),
    *("embedding", "index", "index_select", "gather", "scatter", "scatter_add", "index_add"),
    *("index_put", "masked_fill", "tril", "triu", "flip", "constant_pad_nd", "native_dropout"),
    *("slice_backward", "select_backward", "nll_loss_backward", "nll_loss2d_backward"),
    *("max", "min", "amax", "amin", "argmax", "argmin", "any", "all", "topk", "unsafe_split"),
}
