"""Saves and loads with torch.distributed.checkpoint, under the unsplit model's names."""

import os
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ppc._errors import bad_input

_METADATA = ".metadata"  # It is written last, so a checkpoint that has it is whole.


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Every rank calls this. `model` is a `Pipeline`, or the unsplit model in one process.

    `extra` is for what all ranks share, such as the step and a scheduler's state dict. The folder
    must not hold a checkpoint yet: a crash while one is overwritten would spoil both.
    """
    import torch.distributed.checkpoint as dcp  # slow to import

    if (Path(folder) / _METADATA).exists():
        raise bad_input(
            f"`{folder}` already holds a checkpoint", "save each to a folder of its own"
        )
    state = {"model": model.state_dict(), "extra": pickle.dumps(dict(extra or {}))}
    if optimizer is not None:
        state["optimizer"] = _optimizer_state(model, optimizer)
    with _reporting(folder):
        dcp.save(state, checkpoint_id=folder)


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> dict[str, Any]:
    """Loads what was saved under any partition, and returns its `extra`.

    Like torch.distributed.checkpoint itself it uses pickle, so load only what you trust.
    """
    import torch.distributed.checkpoint as dcp

    if not (Path(folder) / _METADATA).is_file():
        raise bad_input(
            f"`{folder}` holds no complete checkpoint", "name a folder that was saved to"
        )
    state = {"model": model.state_dict(), "extra": b""}
    if optimizer is not None:
        saved = dcp.FileSystemReader(folder).read_metadata()
        state["optimizer"] = _room_for(saved, _names(model, optimizer))
    with _reporting(folder):
        dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
    if optimizer is not None:
        _restore(optimizer, _names(model, optimizer), state["optimizer"])
    extra: dict[str, Any] = pickle.loads(state["extra"])
    return extra


@contextmanager
def _reporting(folder: str | os.PathLike[str]) -> Iterator[None]:
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        raise bad_input(
            f"the checkpoint `{folder}` failed on rank {rank}: {cause}",
            "check the folder, and that the model is the one that was saved",
        ) from cause


def _names(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[nn.Parameter, str]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    optimized = [
        each for group in optimizer.param_groups for each in group["params"] if each.numel()
    ]
    if any(each not in names for each in optimized):
        raise bad_input(
            "the optimizer has parameters that the model lacks", "pass the two that belong together"
        )
    return {each: names[each] for each in optimized}


def _optimizer_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Settings are stored with each parameter, since the ranks' groups have different members."""
    names = _names(model, optimizer)
    state = {}
    for group in optimizer.param_groups:
        settings = pickle.dumps(
            {k: v for k, v in group.items() if k not in ("params", "param_names")}
        )
        for each in (each for each in group["params"] if each in names):
            state[names[each]] = {**optimizer.state.get(each, {}), "settings": settings}
    return state


def _room_for(saved: Any, names: dict[nn.Parameter, str]) -> dict[str, Any]:
    """A new optimizer has no state yet, so the checkpoint says what there is to load."""
    state: dict[str, Any] = {name: {"settings": b""} for name in names.values()}
    for key, path in saved.planner_data.items():
        if path[0] == "optimizer" and path[1] in state:
            entry = saved.state_dict_metadata[key]
            is_tensor = hasattr(entry, "size")
            room = torch.empty(entry.size, dtype=entry.properties.dtype) if is_tensor else None
            _put(state, path[1:], room)
    return state


def _put(state: dict[str, Any], path: tuple[Any, ...], value: Any) -> None:
    if len(path) != 2:
        raise bad_input(
            f"the optimizer's state `{'.'.join(map(str, path))}` is nested",
            "checkpoint this optimizer with torch.distributed.checkpoint itself",
        )
    state[path[0]][path[1]] = value


def _restore(
    optimizer: torch.optim.Optimizer, names: dict[nn.Parameter, str], loaded: dict[str, Any]
) -> None:
    packed = optimizer.state_dict()
    packed["state"] = {}
    for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        for parameter, number in zip(group["params"], numbered["params"], strict=True):
            if parameter in names:
                state = dict(loaded[names[parameter]])
                numbered.update(pickle.loads(state.pop("settings")))
                if state:
                    packed["state"][number] = state
    optimizer.load_state_dict(packed)
