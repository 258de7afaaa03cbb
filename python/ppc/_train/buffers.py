"""Gives all copies of a buffer the value of the lowest rank's, as DistributedDataParallel does."""

import ctypes
import hashlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch
from torch import nn

from ppc._base.layers import Layer
from ppc._cluster.team import Meeting, as_bytes, is_dense
from ppc._model.plan import Plan
from ppc._train.holding import set_tensor

# Where this rank keeps each buffer, under a key that is the same on the ranks that have a copy.
Slots = Mapping[Hashable, list[tuple[nn.Module, str]]]


def find_shared(plan: Plan, layers: list[Layer], own: Collection[int]) -> Slots:
    """Those that layers on different ranks have in common, whether or not this one is among them.

    The executor sees to the replicas' other buffers, but it does not know of these ties.
    """
    ranks: dict[torch.Tensor, set[int]] = defaultdict(set)
    slots: dict[torch.Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for stage in plan.stages:
        for index in stage.layers:
            for module in layers[index].modules():
                for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                    ranks[buffer].add(stage.rank)
                    slots[buffer] += [(module, name)] if index in own else []
    return dict(enumerate(slots[each] for each in ranks if len(ranks[each]) > 1))


def saved_names(module: nn.Module) -> list[str]:
    unsaved = module._non_persistent_buffers_set
    return [name for name, _ in module._buffers.items() if name not in unsaved]


def find_saved(root: nn.Module, stage: int) -> Slots:
    """Those in the state dict. The others are caches, which each replica builds for its data."""
    return {
        (stage, path, name): [(module, name)]
        for path, module in root.named_modules()
        for name in saved_names(module)
    }


def align(meeting: Meeting, slots: Slots) -> None:
    """Most buffers are constants, so the ranks compare digests, and send only what differs."""
    values = {key: getattr(*places[0]) for key, places in slots.items() if places}
    digests = {key: _digest(value) for key, value in values.items() if value is not None}
    wanted, sources = meeting.decide(digests, _route)
    outgoing = {rank: {key: values[key] for key in keys} for rank, keys in wanted.items()}
    for key, value in meeting.exchange(outgoing, sources):
        for module, name in slots[key]:
            set_tensor(module, name, value)
    meeting.decide()


def _digest(tensor: torch.Tensor) -> Any:
    """None for a tensor that cannot be compared so."""
    if not is_dense(tensor):
        return None
    data = as_bytes(tensor)
    memory = (ctypes.c_char * len(data)).from_address(data.data_ptr()) if len(data) else b""
    return tuple(tensor.shape), hashlib.sha256(memory).digest()


def _route(digests: list[dict[Hashable, Any]]) -> list[Any]:
    """For each rank, the keys that it sends to each other one, and the ranks that it hears from."""
    sends: list[dict[int, list[Hashable]]] = [defaultdict(list) for _ in digests]
    sources: list[set[int]] = [set() for _ in digests]
    first: dict[Hashable, int] = {}
    for rank, own in enumerate(digests):
        for key, digest in own.items():
            source = first.setdefault(key, rank)
            if source != rank and (digest is None or digest != digests[source][key]):
                sends[source][rank].append(key)
                sources[rank].add(source)
    return list(zip(sends, sources, strict=True))
