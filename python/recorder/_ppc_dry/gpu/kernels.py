"""Where PyTorch chooses a kernel by the device, this chooses CUDA's, which keeps less memory."""

import math
from typing import Any

import torch
import torch.nn.functional as functional
from _ppc_patches import wrap
from torch import Tensor

from _ppc_dry import facts, imports
from _ppc_dry.hollow.values import SMALL

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)


def _attention(
    attend: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if torch.is_autocast_enabled("cuda") and query.is_cuda:
        dtype = torch.get_autocast_dtype("cuda")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    is_fused = query.is_cuda and query.dim() == 4 and query.dtype is key.dtype is value.dtype
    if not is_fused or (query.shape[1] != key.shape[1] and not enable_gqa):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if attn_mask is None and query.dtype in _HALVES and query.shape[-1] == value.shape[-1]:
        return aten._scaled_dot_product_flash_attention(
            query, key, value, dropout_p, is_causal, scale=scale
        )[0]
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -math.inf))
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, torch.is_grad_enabled(), dropout_p, is_causal, scale=scale
    )[0]


def _dropout(
    drop: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if training and 0 < p < 1 and not inplace and input.is_cuda:
        return torch.native_dropout(input, p, True)[0]
    return drop(input, p, training, inplace)


def _one_hot(encode: Any, tensor: Tensor, num_classes: int = -1) -> Tensor:
    """The CPU's kernel reads the indices on the host, to check them."""
    if num_classes < 0 or not tensor.is_cuda or type(tensor) is not Tensor:
        return encode(tensor, num_classes)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)


def _truncated_normal(
    draw: Any, tensor: Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
) -> Tensor:
    """PyTorch draws until it rejects no value, which stand-ins may never reach."""
    if tensor.numel() <= SMALL:
        return draw(tensor, mean, std, a, b, generator)
    with torch.no_grad():
        return tensor.normal_(mean, std, generator=generator)


class _FusedAttention(torch.autograd.Function):
    """FlexAttention as its compiled kernel would run: it keeps no matrix of scores."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Any:
        mixed = query[..., :1, :1] @ key[:1, :1, :1, :1] @ value[:1, :1, :1, :1]
        output = mixed.expand(*query.shape[:-1], value.shape[-1]).contiguous()
        totals = output[..., 0].float()
        context.save_for_backward(query, key, value, output, totals)
        return output, totals

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: Tensor) -> Any:
        return tuple(each * gradient[:1, :1, :1, :1] for each in context.saved_tensors[:3])


def _flex_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Any:
    output, totals = _FusedAttention.apply(query, key, value)
    return output, totals, totals


def _pretend_flex(module: Any) -> None:
    module._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG = True
    module.flex_attention_hop = _flex_attention


def _compile(compile: Any, *args: Any, **kwargs: Any) -> Any:
    torch.compiler.set_stance("force_eager")
    if args and isinstance(args[0], torch.nn.Module):
        facts.assume(
            "what torch.compile was given makes the same calls as it does uncompiled, which is "
            "how it ran; compiled, it may need less memory"
        )
    return compile(*args, **kwargs)


def _refuse_triton(run: Any, kernel: Any, *args: Any, **kwargs: Any) -> None:
    facts.give_up(
        f"the Triton kernel `{kernel.__name__}` can be neither skipped nor run",
        "call it from a torch.library.custom_op that has a fake kernel, or turn it off",
    )


def _refuse_tuned_triton(run: Any, tuner: Any, *args: Any, **kwargs: Any) -> None:
    _refuse_triton(run, tuner.base_fn)


def install() -> None:
    wrap(functional, "scaled_dot_product_attention", _attention)
    wrap(functional, "dropout", _dropout)
    wrap(functional, "one_hot", _one_hot)
    wrap(torch.nn.init, "_no_grad_trunc_normal_", _truncated_normal)
    torch.backends.cudnn.is_acceptable = lambda tensor: False
    torch.backends.mha.set_fastpath_enabled(False)  # It would make nested tensors.
    wrap(torch, "compile", _compile)
    after = imports.after_import
    after("torch.nn.attention.flex_attention", _pretend_flex)
    after("triton.runtime.jit", lambda module: wrap(module.JITFunction, "run", _refuse_triton))
    after("triton.runtime.autotuner", lambda m: wrap(m.Autotuner, "run", _refuse_tuned_triton))
