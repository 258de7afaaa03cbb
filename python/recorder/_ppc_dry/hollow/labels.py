"""Says what device memory is for, from the modules and optimizers that hold it."""

from typing import Any

import torch

from _ppc_dry.hollow import blocks


def _label(tensor: Any, kind: str, is_weight: bool = False) -> None:
    if isinstance(tensor, torch.Tensor) and (block := blocks.find_block(tensor)) is not None:
        block.label(kind)
        block.is_weight |= is_weight


def label_module(module: Any) -> None:
    for member in torch.nn.Module.modules(module):  # Frameworks redefine `buffers` and the like.
        for parameter in member._parameters.values():
            if parameter is not None:
                _label(parameter, "parameters", is_weight=True)
                _label(getattr(parameter, "ds_tensor", None), "parameters")  # ZeRO-3's shard
                _label(getattr(parameter, "main_grad", parameter.grad), "gradients")
        for buffer in member._buffers.values():
            _label(buffer, "parameters", is_weight=True)


def label_optimizer(optimizer: Any) -> None:
    """Label the modules after this. A parameter that none of them holds is a master copy."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            _label(parameter, "optimizer state")
            _label(parameter.grad, "gradients")
            for state in optimizer.state.get(parameter, {}).values():
                _label(state, "optimizer state")
