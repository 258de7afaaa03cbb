"""Layers as they run on one rank of a job: with its groups, and its parts of their weights."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ppc._base.errors import fault, unknown_name
from ppc._base.layers import Layer
from ppc._base.reshapes import Reshape
from ppc._base.spreading import HELD, Axes, Handover, Held, Styles, present_spread, spread_as
from ppc._cluster import dry_run
from ppc._spread import redirection
from ppc._spread.cutting import Cut, Cutting
from ppc._spread.groups import Link, PlanGroup, PlanMesh
from ppc._spread.links import InStep, Pretended, at_calling_line
from ppc._spread.watch import Watch

GROUPS = {"data": 1, "tensor": 2, "expert": 5}  # with their numbers in model.proto
_NOTHING = object()
Entry = tuple[dict[str, Any], str, Any]


def group(name: str) -> dist.ProcessGroup:
    """For a layer's own collectives: the plan's "tensor", "data" or "expert" group of this rank.

    Ask for it in `forward`. Outside a pipeline it has this process alone.
    """
    if name not in GROUPS:
        raise unknown_name("group", name, list(GROUPS))
    return _in_use().group(name)


def device_mesh() -> DeviceMesh:
    """The ranks of this stage, with the dimensions "data" and "tensor". See `group`."""
    return _in_use().mesh


def _in_use() -> "Spread":
    spread = present_spread()
    if not isinstance(spread, Spread):
        return _alone()
    spread.was_asked = True
    return spread


@functools.cache
def _alone() -> "Spread":
    return Spread([], Axes(), Styles(), torch.device("cpu"))


def _is_in_pass() -> bool:
    spread = present_spread()
    return isinstance(spread, Spread) and spread.owns_thread()


def _redirect(given: dist.ProcessGroup) -> dist.ProcessGroup | None:
    if isinstance(given, PlanGroup) or not _is_in_pass() or given.size() == 1:
        return None
    return None if given.group_desc == dry_run.DESCRIPTION else _in_use().group_like(given)


@contextmanager
def _set(entries: list[Entry]) -> Iterator[list[Entry]]:
    """It gives the entries that undo it."""
    before = [(table, key, table.get(key, _NOTHING)) for table, key, _ in entries]
    _write(entries)
    try:
        yield before
    finally:
        _write(before)


def _write(entries: list[Entry]) -> None:
    for table, key, value in entries:
        if value is _NOTHING:
            table.pop(key, None)
        else:
            table[key] = value


class Spread:
    """Without `channels` it only pretends to communicate, as the first member of each group.

    With `axes` of None, the job's sizes are not known yet, and any group will do.
    """

    def __init__(
        self,
        layers: list[Layer],
        axes: Axes | None,
        styles: Styles,
        device: torch.device,
        channels: Callable[[int], Link] | None = None,
    ) -> None:
        self.axes = axes or Axes()
        self.was_asked = False  # for a group, by a layer
        self.whole_reshapes: set[Reshape] = set()  # that the layers made before they were cut
        self._knows_job = axes is not None
        self._device = device
        self._channels = channels
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._groups: dict[Hashable, PlanGroup] = {}
        self._watch: Watch | None = None
        self._thread: int | None = None
        self._entries: list[Entry] = []
        self._undoing: list[Entry] = []
        self.cutting = Cutting(layers, self.axes, styles, lambda: self.mesh, self.group)
        self.handover = Handover(self.cutting.cuts_sequence)
        redirection.install(_redirect, _is_in_pass)

    def cut_of(self, weight: torch.Tensor) -> Cut:
        return self.cutting.cuts.get(weight, Cut())

    def look_of(self, modules: list[nn.Module]) -> Hashable:
        return self.cutting.look_of(modules)

    def _members(self, name: str) -> list[int]:
        """All ranks must capture the same, so there each takes itself for the first."""
        if self._channels:
            return self.axes.members(name, self._rank)
        return [self._rank + each for each in self.axes.members(name, 0)]

    def group(self, name: str) -> PlanGroup:
        if name not in self._groups:
            members = self._members(name)
            link: Any = Pretended(len(members), functools.partial(self._hear, name))
            if self._channels and len(members) > 1:
                link = InStep(functools.partial(self._channels, GROUPS[name]))
            self._groups[name] = PlanGroup(members, self._rank, link)
        return self._groups[name]

    def group_like(self, given: dist.ProcessGroup) -> PlanGroup:
        """The plan's group with the same members as one of the trainer's."""
        ranks = dist.get_process_group_ranks(given)
        if not self._knows_job:
            link = Pretended(len(ranks), lambda *_: None)
            return self._groups.setdefault(tuple(ranks), PlanGroup(ranks, self._rank, link))
        for name in GROUPS:
            if self.axes.members(name, self._rank) == ranks:
                return self.group(name)
        raise at_calling_line(
            fault(
                "collective-mismatch",
                f"a layer starts a collective among the ranks {ranks}, which are no group of "
                "the plan, so it would hang",
                'pass group=ppc.group("data"), or "tensor" or "expert". Other stages are at work '
                "on other microbatches, so a layer can reach only ranks of its own",
            )
        )

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        offsets = [each - self._rank for each in self._members("tensor")]
        ranks = [[first + each for each in offsets] for first in self._members("data")]
        groups = {name: self.group(name) for name in ("data", "tensor")}
        return PlanMesh(self._device, ranks, self._rank, groups)

    def _hear(self, name: str, *call: Any) -> None:
        if self._watch and self._watch.is_running and getattr(self.axes, name) > 1:
            self._watch.note(name, *call)

    def _note_part(self, tensor: torch.Tensor, axis: int | None) -> None:
        if self._watch and self._watch.is_running and self.axes.tensor > 1:
            self._watch.note_part(tensor, axis)

    def mark_filler(self, is_filler: bool) -> None:
        for name in ("data", "expert"):
            self.group(name).filling_for = (
                name if is_filler and getattr(self.axes, name) > 1 else None
            )

    def watch(self, weights: list[torch.Tensor]) -> Watch | None:
        if not self._knows_job or self._channels:
            return None
        self._watch = Watch(
            weights, self._name_of_group, self.axes.tensor, self.handover, self.whole_reshapes
        )
        return self._watch

    def _name_of_group(self, registered: str) -> str | None:
        names = (name for name, each in self._groups.items() if each.group_name == registered)
        return next((str(x) for x in names if self._groups[x].size() > 1), None)

    def owns_thread(self) -> bool:
        """The trainer's other threads, such as a logger's, make their own calls."""
        is_autograd = torch._C._current_graph_task_id() != -1
        return is_autograd or threading.get_ident() == self._thread

    def use(self, layers: list[Layer], weights: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """While it is `running`, these layers compute with the values of `weights` for its keys."""
        modules = dict.fromkeys(each for layer in layers for each in layer.modules())
        tables = {id(each._parameters): each._parameters for each in modules}
        self._entries = [
            (table, name, weights[each])
            for table in tables.values()
            for name, each in table.items()
            if each is not None and each in weights
        ]
        held = {id(each._parameters) for each in modules}
        self._entries += [
            (vars(module), key, value)
            for module, attributes in self.cutting.attributes.items()
            if id(module._parameters) in held
            for key, value in attributes.items()
        ]

    @classmethod
    def pretending(
        cls, layers: list[Layer], axes: Axes, styles: Styles, device: torch.device
    ) -> Self:
        """With stand-ins of this rank's sizes for the weights, on the meta device."""
        spread = cls(layers, axes, styles, device)
        weights = {}
        for name, weight in (each for layer in layers for each in layer.named_parameters()):
            if weight not in weights and weight.layout == torch.strided:
                cut = spread.cut_of(weight)
                blank = torch.empty_like(weight, device="meta")
                blank = blank if cut == Cut() else blank.new_empty(cut.local_shape(weight, axes))
                weights[weight] = nn.Parameter(blank, weight.requires_grad)
                vars(weights[weight]).update(vars(weight))
                vars(weights[weight])[HELD] = Held(name, cut.dimension is not None, cut.is_expert)
        spread.use(layers, weights)
        return spread

    def in_place(self) -> AbstractContextManager[list[Entry]]:
        """Puts what `use` was given into the modules."""
        return _set(self._entries)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        with ExitStack() as stack:
            self._undoing = stack.enter_context(self.in_place())
            stack.enter_context(spread_as(self))
            if self._knows_job and not self._channels:
                from ppc._spread.styles import looking_into_dtensor  # DTensor is slow to import.

                stack.enter_context(looking_into_dtensor(self._note_part))
            yield

    @contextmanager
    def suspended(self) -> Iterator[None]:
        if not self._knows_job:
            yield
            return
        with _set(self._undoing), Spread([], None, Styles(), self._device).running():
            yield
