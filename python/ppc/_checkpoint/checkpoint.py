"""Saves and loads all that a run needs to resume, under the unsplit model's names.

The checkpoint stands for a nested dict:

    model       the state dict
    optimizer   for each parameter's name, its state
    layout      for each rank, its seat and a record of each of its optimizers
    ranks       for each rank, its extra, its generators, and optimizer state of no one parameter

The first format had only `model`, `optimizer`, and one `extra` for all ranks.
"""

import dataclasses
import functools
import os
import pickle
import uuid
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import nn

from ppc._base.errors import bad_input
from ppc._checkpoint import files, rank_state
from ppc._checkpoint.files import Key, Reader
from ppc._checkpoint.optimizers import (
    Loader,
    Optimizers,
    Record,
    describe,
    name_all,
    records_of_first_format,
)
from ppc._checkpoint.rank_state import Inheritance, Seat
from ppc._cluster import absent, distributed
from ppc._cluster.background import Saving, finish_saving
from ppc._cluster.team import Team
from ppc._train.part import LOSS, Part, undone_on_error

_LOADERS = "ppc.loaders"  # in `extra`
_SAME_MODEL = "load it into the model that was saved"


@overload
def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Mapping[str, Any] | None = None,
    *,
    background: Literal[True],
) -> Saving: ...
@overload
def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Mapping[str, Any] | None = None,
    *,
    background: bool = False,
) -> Saving | None: ...
def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Mapping[str, Any] | None = None,
    *,
    background: bool = False,
) -> Saving | None:
    """Every rank calls this. It also saves each rank's generators, and the place of `pipe.loader`.

    Args:
        folder: One that all ranks share. It must not hold a checkpoint yet: a crash while one is
            overwritten would spoil both.
        model: A `Pipeline`, or the unsplit model.
        optimizer: One, or a list of them.
        extra: This rank's other state, such as the step and a scheduler's state dict.
        background: Copy the state to the host, and write it while training goes on. The result has
            `wait()`, which the next save or load also calls.
    """
    part = _part_of(model)
    call = "ppc.save_checkpoint" + (" in the background" if background else "")
    with (part._team if part else _whole_job()).meeting(call) as meeting:
        finish_saving()
        seat = _seat_of(part)
        if part:
            part._check()
            part._align_buffers(meeting)  # So that the run goes on as one that resumes would.
            if positions := part._loaders.states():
                extra = {**(extra or {}), _LOADERS: positions}
        optimizers = name_all(optimizer, model)
        records, entries = describe(optimizers, meeting.rank)
        entries |= rank_state.entries(meeting.rank, extra, _device_of(model))
        # Replicas share the writing of what they agree on. All else is the first one's.
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name, value in model.state_dict().items():
            absent.require_values(value)
            if seat.replica == 0 or name in parameters:
                entries["model", name] = value
        layout = meeting.decide(
            {"seat": dataclasses.asdict(seat), "optimizers": records},
            lambda every: [every] + [None] * (len(every) - 1),
        )
        if layout:
            entries["layout",] = layout
        team = meeting.side_team() if background else None
        write = files.prepare(Path(folder), entries, meeting, copy=background)
        if team is None:
            write(meeting)
            return None

    def write_aside() -> None:
        with team.meeting(call) as meeting:
            write(meeting)

    return Saving(write_aside)


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    without: Collection[str] = (),
) -> dict[str, Any]:
    """Loads what was saved under any partition, and returns this rank's `extra`.

    Every rank of a pipeline calls this. If it raises, nothing has changed on any of them. Like
    torch.distributed.checkpoint itself it uses pickle, so load only what you trust.

    Args:
        folder: As given to `save_checkpoint`.
        model: A `Pipeline`, or the unsplit model.
        optimizer: One, or a list of them. With none, only the model and generators are loaded.
        without: Names in `extra` to leave out, since they do not hold under this layout.
    """
    part = _part_of(model)
    with (part._team if part else Team()).meeting("ppc.load_checkpoint") as meeting:
        finish_saving()
        if part:
            part._holding.check()
        without = [without] if isinstance(without, str) else without
        optimizers = name_all(optimizer, model)
        reader = Reader(Path(folder), meeting)
        names = _match_names(reader, model, part)
        layout = reader.one("layout") if "layout" in reader.members() else []
        heir = Inheritance(reader, [Seat(**each["seat"]) for each in layout], _seat_of(part))
        records = [each for rank in heir.preference() for each in layout[rank]["optimizers"]]
        if not layout and optimizers:
            records = records_of_first_format(reader)
        own_records = [] if heir.own is None else layout[heir.own]["optimizers"]
        loader = Loader(reader, model, records, own_records)
        prepared = [loader.prepare(each, index) for index, each in enumerate(optimizers)]
        claim = reader.identity, os.fspath(folder), names, loader.used if optimizers else None
        meeting.decide(claim, functools.partial(_check_all_is_used, reader, model, records))

        if layout:
            extra = heir.extra(without, loader.same_groups)
        else:
            extra = {k: v for k, v in pickle.loads(reader.one("extra")).items() if k not in without}
        generators = heir.generators()
        state = _read_model(reader, model, names)
        meeting.decide()
        with ExitStack() as undo:
            for each in prepared:
                undo.enter_context(each.loaded())
            undo.enter_context(undone_on_error(model))
            try:
                (model._load if isinstance(model, Part) else model.load_state_dict)(
                    state, strict=True
                )
            except RuntimeError as error:
                reason = " ".join(str(error).split())
                raise bad_input(f"`{folder}` does not fit: {reason}", _SAME_MODEL) from error
            meeting.decide()
    rank_state.set_generators(generators, _device_of(model))
    positions = extra.pop(_LOADERS, ())
    if part:
        part._loaders.load(positions)
    return extra


def _part_of(model: nn.Module) -> Part | None:
    if not isinstance(model, nn.Module):
        raise bad_input(
            f"a {type(model).__name__} is not a model",
            "pass the folder, and then the Pipeline or the unsplit nn.Module",
        )
    return next((each for each in model.modules() if isinstance(each, Part)), None)


def _whole_job() -> Team:
    if not dist.is_initialized():
        return Team()
    name = distributed.gather(uuid.uuid4().hex, torch.device("cpu"))[0]
    where = distributed.rendezvous(dist.get_world_size(), torch.device("cpu"), 0)
    return Team(name, where.rank, where.world, where.store_host)


def _seat_of(part: Part | None) -> Seat:
    if part:
        layers = part._own_paths if part.plan.pipeline > 1 else ()
        return Seat(layers, part.data_rank, part.plan.data)
    if dist.is_initialized():
        return Seat((), dist.get_rank(), dist.get_world_size())
    return Seat((), 0, 1)


def _device_of(model: nn.Module) -> torch.device:
    return next((each.device for each in model.parameters()), torch.device("cpu"))


def _match_names(reader: Reader, model: nn.Module, part: Part | None) -> list[str]:
    """Those that this rank loads."""
    if not {"layout", "extra"} & set(reader.members()):
        raise bad_input(
            f"`{reader.folder}` was not written by ppc.save_checkpoint",
            "load it with torch.distributed.checkpoint, into model.state_dict()",
        )
    saved, names = set(reader.members("model")), []
    for name, value in model.state_dict(keep_vars=True).items():
        is_tensor = isinstance(value, torch.Tensor)
        if name not in saved:
            # The first format has no entry for an empty dict.
            if (part and part._is_loss_constant(name)) or (not is_tensor and value == {}):
                continue
            raise bad_input(
                f"Missing key in the checkpoint `{reader.folder}`: `{name}`", _SAME_MODEL
            )
        if is_tensor and value.is_meta and not absent.is_absent(value):
            raise bad_input(
                f"`{name}` is on the meta device, where it can take no values",
                "load into the Pipeline, or call model.to_empty(device=...) first",
            )
        # A module may resize a buffer as it loads it.
        if isinstance(value, nn.Parameter) and reader.shape("model", name) != value.shape:
            raise bad_input(
                f"`{name}` has the shape {list(value.shape)}, but "
                f"{list(reader.shape('model', name) or ())} in the checkpoint `{reader.folder}`",
                _SAME_MODEL,
            )
        names.append(name)
    return names


def _check_all_is_used(
    reader: Reader, model: nn.Module, records: list[Record], claims: list[Any]
) -> list[None]:
    for rank, (identity, folder, _, _) in enumerate(claims):
        if identity != reader.identity:
            raise bad_input(
                f"rank {rank} loads `{folder}`, which is not rank 0's checkpoint `{reader.folder}`",
                "pass every rank the same folder",
            )
    loaded = {name for _, _, names, _ in claims for name in names}
    # The loss is no part of the unsplit model.
    takes_loss = isinstance(model, Part) or hasattr(model, "loss_fn")
    unexpected = [
        name
        for name in reader.members("model")
        if name not in loaded and (takes_loss or not name.startswith(LOSS))
    ]
    if unexpected:
        more = f" and {len(unexpected) - 1} more" if len(unexpected) > 1 else ""
        raise bad_input(
            f"Unexpected key in the checkpoint `{reader.folder}`: `{min(unexpected)}`{more}",
            _SAME_MODEL,
        )
    if any(used is not None for *_, used in claims):
        used: set[Key] = set().union(*(used or () for *_, used in claims))
        for record in records:
            for key in (key for group in record["groups"] for key in group["keys"]):
                has_state = set(reader.members(*key)) - {"settings"} or record["rest"]
                if has_state and key not in used:
                    raise bad_input(
                        f"the checkpoint `{reader.folder}` has optimizer state for `{key[1]}`, "
                        "which none of the optimizers takes",
                        "pass all that were saved, in a list; or none to load only the model",
                    )
    return [None] * len(claims)


def _read_model(reader: Reader, model: nn.Module, names: list[str]) -> dict[str, Any]:
    own = model.state_dict(keep_vars=True)
    tensors = {("model", name): own[name] for name in names}
    read = reader.read(tensors, cut=tensors)
    state: Any = OrderedDict((name, read.get(("model", name), each)) for name, each in own.items())
    state._metadata = getattr(own, "_metadata", None)
    return state  # type: ignore[no-any-return]
