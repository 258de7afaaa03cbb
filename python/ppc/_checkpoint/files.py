"""A checkpoint's entries, in the files of torch.distributed.checkpoint.

Its planners and its storage do the work. Only the talk between the ranks is ppc's, since that has
to end within the pipeline's deadline.
"""

import dataclasses
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ppc._base.errors import Error, bad_input
from ppc._base.spreading import is_dtensor, local_of
from ppc._cluster import parts
from ppc._cluster.team import Meeting, loads

Key = tuple[Any, ...]  # the path to a value in the nested dict that the checkpoint stands for

_METADATA = ".metadata"  # It is written last, so a checkpoint that has it is whole.
_MAKE_ROOM = "check that the folder can be written to, and has room"


def _flat(key: Key) -> str:
    return ".".join(map(str, key))


@contextmanager
def _reporting(folder: Path, rank: int, remedy: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        refusal = bad_input(f"the checkpoint `{folder}` failed on rank {rank}: {reason}", remedy)
        raise Error(refusal.diagnostics, rank) from error


def prepare(
    folder: Path, entries: Mapping[Key, Any], meeting: Meeting, copy: bool
) -> Callable[[Meeting], None]:
    """Gives what writes the entries. One that several ranks have is written by one of them.

    With `copy`, this rank's share is copied to the host now, and may change afterwards.
    """
    import torch.distributed.checkpoint as dcp  # slow to import

    class Planner(dcp.DefaultSavePlanner):
        meeting: Meeting

        def resolve_data(self, write_item: Any) -> Any:
            self.meeting.progress()
            if write_item.index in copies:
                return copies.pop(write_item.index)
            return super().resolve_data(write_item)

    def plan_all(offers: list[Any]) -> list[Any]:
        plans, planner.metadata = planner.create_global_plan([plan for plan, _ in offers])
        paths = {_flat(key): key for _, keys in offers for key in keys}
        planner.metadata = dataclasses.replace(planner.metadata, planner_data=paths)
        return list(writer.prepare_global_plan(plans))

    def finish(results: list[Any]) -> list[None]:
        _check_visible(Path(writer.path), results)
        writer.finish(planner.metadata, [written for written, _ in results])
        return [None] * len(results)

    def write(meeting: Meeting) -> None:
        planner.meeting = meeting
        try:
            with _reporting(folder, meeting.rank, _MAKE_ROOM):
                written = writer.write_data(plan, planner).wait()
                meeting.decide((written, os.fspath(writer.path)), finish)
        finally:
            copies.clear()

    copies: dict[Any, Any] = {}
    if (folder / _METADATA).exists():
        raise bad_input(
            f"`{folder}` already holds a checkpoint", "save each to a folder of its own"
        )
    with _reporting(folder, meeting.rank, _MAKE_ROOM):
        planner = Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
        writer = dcp.FileSystemWriter(folder.absolute())  # The trainer may change directory.
        flat = {_flat(key): value for key, value in entries.items()}
        planner.set_up_planner(flat, writer.storage_meta(), meeting.rank == 0)
        writer.set_up_storage_writer(meeting.rank == 0, rank=meeting.rank)
        offer = writer.prepare_local_plan(planner.create_local_plan())
        plan = planner.finish_plan(meeting.decide((offer, list(entries)), plan_all))
        if copy:
            planner.meeting = meeting
            for item in plan.items:
                data = planner.resolve_data(item)  # a tensor, or what anything else pickles to
                is_tensor = isinstance(data, torch.Tensor)
                copies[item.index] = data.detach().to("cpu", copy=True) if is_tensor else data
            flat.clear()
            meeting.decide()
    return write


def _check_visible(folder: Path, results: list[Any]) -> None:
    for rank, (written, theirs) in enumerate(results):
        ends = {each.storage_data.relative_path: each.storage_data for each in written}
        for name, last in ends.items():
            file = folder / name
            if not file.is_file() or file.stat().st_size != last.offset + last.length:
                refusal = bad_input(
                    f"rank {rank} saved to `{theirs}`, but rank 0 does not find that in `{folder}`",
                    "pass every rank the same folder, on a file system that all of them share",
                )
                raise Error(refusal.diagnostics, rank)


class Reader:
    """Reads into new tensors on the host, so that a damaged file spoils nothing."""

    def __init__(self, folder: Path, meeting: Meeting) -> None:
        import torch.distributed.checkpoint as dcp

        if not (folder / _METADATA).is_file():
            raise bad_input(
                f"`{folder}` holds no complete checkpoint", "name a folder that was saved to"
            )
        self.folder = folder
        self._meeting = meeting
        with self._reporting():
            self._storage = dcp.FileSystemReader(folder)
            self._metadata = self._storage.read_metadata()
            self._storage.set_up_storage_reader(self._metadata, meeting.rank == 0)
            paths = self._metadata.planner_data or {}
            self._names = {tuple(path): name for name, path in paths.items()}
            self.identity = self._metadata.storage_meta.save_id
        self._members: dict[Key, dict[Any, None]] = {}
        for key in self._names:
            for length in range(len(key)):
                self._members.setdefault(key[:length], {})[key[length]] = None

    def _reporting(self) -> Any:
        return _reporting(self.folder, self._meeting.rank, "it is damaged; load an earlier one")

    def members(self, *key: Any) -> list[Any]:
        return list(self._members.get(key, ()))

    def shape(self, *key: Any) -> torch.Size | None:
        """None if it is not a tensor."""
        return getattr(self._metadata.state_dict_metadata.get(self._names.get(key)), "size", None)

    def dtype(self, *key: Any) -> torch.dtype | None:
        entry = self._metadata.state_dict_metadata.get(self._names.get(key))
        return entry.properties.dtype if hasattr(entry, "properties") else None

    def one(self, *key: Any) -> Any:
        return self.read([key])[key]

    def read(self, keys: Iterable[Key], cut: Mapping[Key, Any] | None = None) -> dict[Key, Any]:
        """A key with entries below it gives them as a dict, or as a list if they are numbered.

        Where `cut` has a DTensor for a key, it reads only this rank's part of those of that shape.
        """
        import torch.distributed.checkpoint as dcp

        meeting, keys = self._meeting, list(keys)

        class Planner(dcp.DefaultLoadPlanner):
            def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
                flat[read_item.dest_index.fqn] = loads(value.getvalue())

            def commit_tensor(self, read_item: Any, tensor: torch.Tensor) -> None:
                meeting.progress()

        def room_for(key: Key, like: Any) -> torch.Tensor | None:
            if (shape := self.shape(*key)) is None:
                return None
            is_cut = is_dtensor(like) and like.shape == shape and key[-1] != "step"
            room = torch.empty(
                local_of(like).shape if is_cut else shape, dtype=self.dtype(*key), device="cpu"
            )
            return parts.cut_as(like, room) if is_cut else room

        def build(key: Key) -> Any:
            if key in self._names:
                return flat[self._names[key]]
            members = {each: build((*key, each)) for each in self.members(*key)}
            is_list = members and members.keys() == set(range(len(members)))
            return [members[index] for index in range(len(members))] if is_list else members

        with self._reporting():
            flat = {
                self._names[each]: room_for(each, (cut or {}).get(key))
                for key in keys
                for each in self._below(key)
            }
            planner = Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
            planner.set_up_planner(flat, self._metadata)
            self._storage.read_data(planner.create_local_plan(), planner).wait()
        return {key: build(key) for key in keys}

    def _below(self, key: Key) -> Iterator[Key]:
        if key in self._names:
            yield key
        for each in self.members(*key):
            yield from self._below((*key, each))
