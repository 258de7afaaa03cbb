"""Moves values between whole tensors and the DTensors of which a rank holds a part."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ppc._base.spreading import is_dtensor
from ppc._cluster.team import Meeting

Tensors = dict[str, Any]


def _place_of(tensor: Any) -> tuple[slice, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    sizes, starts = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def part_of(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """What this rank would hold of `whole`, if that were cut as `like` is."""
    return whole[_place_of(like)] if is_dtensor(like) else whole


def cut_as(like: Any, part: torch.Tensor) -> torch.Tensor:
    """A DTensor that has this rank's part on whatever device it is, in whatever dtype."""
    spec = like._spec
    if part.dtype != like.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=part.dtype))
    return type(like)(part, spec, requires_grad=False)


def _is_first_copy(tensor: Any) -> bool:
    pairs = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(at for placement, at in pairs if placement.is_replicate())


def made_whole(
    meeting: Meeting, groups: Sequence[Mapping[str, Any]], stage: range
) -> Iterator[Tensors]:
    """Gives the first rank of each stage its groups of tensors, one at a time, whole.

    Every rank goes through this to its end, with the groups of its stage's first rank. It needs no
    executor, so that what was trained can be saved after a failure.
    """
    has_parts = any(is_dtensor(x) for each in groups for x in each.values())
    rounds = meeting.decide(len(groups) * has_parts, lambda counts: [max(counts)] * len(counts))
    is_first = meeting.rank == stage[0]
    for index in range(rounds or len(groups)):
        group = groups[index] if index < len(groups) else {}
        cut = {name: each for name, each in group.items() if is_dtensor(each)}
        parts = {
            (name, *((x.start, x.stop) for x in _place_of(each))): each._local_tensor.detach()
            for name, each in cut.items()
            if _is_first_copy(each)
        }
        arriving: Any = ()
        if rounds:
            outgoing = {stage[0]: parts} if cut and not is_first else {}
            arriving = meeting.exchange(outgoing, stage[1:] if cut and is_first else ())
        wholes = {
            name: torch.empty(each.shape, dtype=each.dtype, device="cpu")
            for name, each in cut.items()
            if is_first
        }
        sources: list[Any] = [arriving, parts.items() if is_first else ()]
        for source in sources:
            for (name, *bounds), values in source:
                wholes[name][tuple(slice(*each) for each in bounds)] = values
        if is_first and group:
            yield {**group, **wholes}
