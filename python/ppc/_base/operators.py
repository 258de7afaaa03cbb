"""Reads the calls of PyTorch's operators, as a dispatch mode is given them."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_SCALARS = {type(None), bool, int, float, torch.SymInt, torch.dtype, torch.device}


def tensors_in(value: Any) -> list[torch.Tensor]:
    """For an operator's arguments and results, this is several times as fast as a pytree."""
    if isinstance(value, torch.Tensor):
        return [value]
    if type(value) in (tuple, list, dict):
        members = value.values() if type(value) is dict else value
        return [x for each in members if type(each) not in _SCALARS for x in tensors_in(each)]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def reads_only_the_type(operation: Any) -> bool:
    name = operation.overloadpacket.__name__
    return bool(name.startswith("new_") or name.endswith("_like"))


def by_name(operation: Any, arguments: Any, keywords: Any) -> dict[str, Any]:
    names = (each.name for each in operation._schema.arguments)
    return {**dict(zip(names, arguments, strict=False)), **keywords}


def written_by(operation: Any, named: dict[str, Any]) -> list[torch.Tensor]:
    declared = operation._schema.arguments
    return tensors_in(
        [named.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]
    )
