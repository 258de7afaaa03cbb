"""Replaces the weights in a folder so that, whenever a crash comes, it never loads as a mixture.

All files are first written to a hidden folder inside it. The shards then move out under names that
are free, and one rename of the index switches from the old weights to the new.
"""

import filecmp
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppc._base.errors import Error, bad_input
from ppc._cluster.team import Meeting
from ppc._pretrained.source import ADAPTER_CONFIG, CONFIG, INDEX, WEIGHTS

_STAGING = ".ppc-saving-"
_SHARD = re.compile(r"model(-\d+)?-\d{5}-of-\d{5}\.safetensors")


@dataclass(frozen=True)
class Shard:
    rank: int
    name: str  # in the hidden folder
    size: int
    shapes: Mapping[str, tuple[int, ...]]
    tensor_bytes: int


@contextmanager
def staging(folder: Path, meeting: Meeting) -> Iterator[Path]:
    """The hidden folder. Rank 0 makes it, and removes it with whatever has not moved out."""
    name = _STAGING + uuid.uuid4().hex
    try:
        if meeting.rank == 0:
            for left_by_crash in folder.glob(f"{_STAGING}*"):
                shutil.rmtree(left_by_crash, ignore_errors=True)
            (folder / name).mkdir(parents=True)
        name = meeting.decide(name, lambda names: names[:1] * len(names))
        yield folder / name
    except OSError as error:
        raise bad_input(
            f"rank {meeting.rank} cannot save to `{folder}`: {error}",
            "check that it is a folder that can be written to, and has room",
        ) from error
    finally:
        if meeting.rank == 0:
            shutil.rmtree(folder / name, ignore_errors=True)


def not_shared(folder: Path, rank: int) -> Error:
    refusal = bad_input(
        f"rank {rank} and rank 0 do not see the same files in `{folder}`",
        "pass every rank the same folder, on a file system that all of them share",
    )
    return Error(refusal.diagnostics, rank)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish_model(staged: Path, shards: list[Shard], metadata: Mapping[str, Any]) -> None:
    folder = staged.parent
    for shard in shards:
        file = staged / shard.name
        if not file.is_file() or file.stat().st_size != shard.size:
            raise not_shared(folder, shard.rank)
    stale = _weight_files(folder)
    if len(shards) == 1:
        entry = WEIGHTS
        (staged / shards[0].name).rename(staged / entry)
    else:
        entry = INDEX
        files: dict[str, str] = {}
        for shard, name in zip(shards, _free_names(folder, len(shards)), strict=True):
            (staged / shard.name).rename(folder / name)
            files |= dict.fromkeys(shard.shapes, name)
        total = {**metadata, "total_size": sum(each.tensor_bytes for each in shards)}
        index = json.dumps({"metadata": total, "weight_map": files}, indent=2, sort_keys=True)
        (staged / entry).write_text(index + "\n", encoding="utf-8")
    # from_pretrained prefers a single file to an index, so that one goes first.
    _publish(staged, CONFIG, sorted(stale - {entry}, key=lambda name: (name != WEIGHTS, name)))


def publish_adapter(staged: Path) -> None:
    _publish(staged, ADAPTER_CONFIG, [])


def _publish(staged: Path, config: str, stale: list[str]) -> None:
    """If the configuration changes, the folder has none meanwhile, and so does not load."""
    files = [each for each in staged.rglob("*") if each.is_file()]
    targets = {each: staged.parent / each.relative_to(staged) for each in files}
    for file, target in targets.items():
        sync(file)
        target.parent.mkdir(exist_ok=True)
    configs = [each for each in files if each.name == config]
    for file in configs:
        if targets[file].exists() and not filecmp.cmp(file, targets[file], shallow=False):
            targets[file].unlink()
    for file in files:
        if file not in configs:
            file.replace(targets[file])
    sync(staged.parent)
    for name in stale:
        (staged.parent / name).unlink(missing_ok=True)
    for file in configs:
        file.replace(targets[file])
    sync(staged.parent)


def _weight_files(folder: Path) -> set[str]:
    listed = {WEIGHTS, INDEX}
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        shards = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
        listed |= {each for each in shards if each.endswith(".safetensors")}
    return {each for each in os.listdir(folder) if each in listed or _SHARD.fullmatch(each)}


def _free_names(folder: Path, count: int) -> list[str]:
    stems = itertools.chain(["model"], (f"model-{each}" for each in itertools.count(2)))
    choices = (
        [f"{stem}-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
        for stem in stems
    )
    taken = set(os.listdir(folder))
    return next(names for names in choices if taken.isdisjoint(names))
