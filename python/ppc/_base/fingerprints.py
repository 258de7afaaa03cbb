"""Tells which layers behave alike, so that they are traced once."""

from typing import Any

import torch
from torch import nn

from ppc._base.layers import Layer, Piece, Shell


def fingerprint(layer: Layer) -> Any:
    """Equal for two layers that differ only in their tensors' values, and so behave alike."""
    ignored = ("layer_idx",) if isinstance(layer.module, Piece) else ()
    seen: dict[int, int] = {}

    def of(value: Any) -> Any:
        if isinstance(value, type(None) | bool | int | float | str):
            return type(value), value
        if isinstance(value, tuple | list):
            return tuple(map(of, value))
        if isinstance(value, dict):
            return tuple((of(key), of(member)) for key, member in value.items())
        if isinstance(value, set):
            return frozenset(map(of, value))
        if not isinstance(value, torch.Tensor | nn.Module):
            return "object", id(value)
        if id(value) in seen:
            return "again", seen[id(value)]
        seen[id(value)] = len(seen)
        if isinstance(value, torch.Tensor):
            return type(value), value.shape, value.stride(), value.dtype, value.requires_grad
        if isinstance(value, Piece):
            return type(value), value.likeness, value.training, of(list(value.members.values()))
        if isinstance(value, Shell):
            return Shell, id(value.owner)
        state = {name: each for name, each in vars(value).items() if name not in ignored}
        return type(value), of(state)

    return of(layer.module), id(layer.loss_fn)
