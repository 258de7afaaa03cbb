"""Autocast for a device. It runs on the CPU's dispatch key, with CUDA's rule for each operator.

The rules decide the dtype of what is sent, and they differ: on CUDA, a norm or a softmax gives f32.
"""

import functools
import warnings
from typing import Any

import torch
from _ppc_patches import wrap
from torch.utils._pytree import tree_map_only

from _ppc_dry.hollow.signatures import tensors_in

_KEY = torch._C.DispatchKey.AutocastCPU
# Of the operators that only CUDA has a rule for. Those not named here run in f32.
_LOWER = """_convolution convolution addmv addr einsum mv chain_matmul linalg_multi_dot lstm_cell
    gru_cell rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot index_put tensordot scatter_add"
_RESULT_IN_F32 = "softmax log_softmax cumprod cumsum sum linalg_vector_norm linalg_matrix_norm"
_libraries: list[Any] = []


def _is_eligible(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() and tensor.dtype is not torch.float64)


def _cast_and_call(operator: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    eligible = [each for each in tensors_in(args) if _is_eligible(each) and each.is_cuda]
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
        if not eligible:
            return operator(*args, **kwargs)
        if name in _RESULT_IN_F32.split():
            if not any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
                kwargs["dtype"] = torch.float32
            return operator(*args, **kwargs)
        is_narrow = name in _WIDEST.split() and all(e.dtype is not torch.float32 for e in eligible)
        is_lower = is_narrow or name in _LOWER.split()
        dtype = torch.get_autocast_dtype("cuda") if is_lower else torch.float32
        cast = tree_map_only(torch.Tensor, lambda t: t.to(dtype) if _is_eligible(t) else t, args)
        return operator(*cast, **kwargs)


def _set_for_both(setter: Any, *args: Any) -> None:
    setter(*args)
    if len(args) == 1 or args[0] == "cuda":
        setter("cpu", args[-1])


def install() -> None:
    wrap(torch, "set_autocast_enabled", _set_for_both)
    wrap(torch, "set_autocast_dtype", _set_for_both)
    on_cuda, on_cpu = (
        set(torch._C._dispatch_get_registrations_for_dispatch_key(key))
        for key in ("AutocastCUDA", "AutocastCPU")
    )
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        for each in sorted(on_cuda ^ on_cpu):
            space, _, full_name = each.partition("::")
            name, _, overload = full_name.partition(".")
            if space != "aten":
                continue
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            kernel = functools.partial(_cast_and_call, operator, name)
            library.impl(
                full_name,
                kernel if each in on_cuda else torch.library.fallthrough_kernel,
                _KEY.name,
            )
