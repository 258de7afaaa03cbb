"""Chooses the moments of a traced run at which one layer ends and the next begins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ppc._split.interception import Key
from ppc._split.structures import Path
from ppc._split.tracing import TARGET, Event, Tracer, Value


class Mark(NamedTuple):
    """A moment, as every run of the model can recognize it."""

    key: Key
    is_before: bool


@dataclass(frozen=True)
class Cut:
    event: Event
    is_before: bool

    @property
    def time(self) -> int:
        return self.event.start if self.is_before else self.event.end + 1

    @property
    def mark(self) -> Mark:
        return Mark(self.event.key, self.is_before)


@dataclass(frozen=True)
class Cuts:
    names: list[str]  # of the layers. Any part after them is the loss.
    between: list[Cut]
    main_loss: tuple[Event, Path] | None  # what the loss adds its routers' terms to


def choose_cuts(tracer: Tracer, block_calls: list[Event], loss: Value | None) -> Cuts:
    """`block_calls` is as `starts_of` gives it."""
    *starts, last = block_calls
    uses = [each for each in tracer.operations if each.uses]
    head = _find_head(loss, tracer, last.end) if loss else None
    loss_cut = _cut_before_loss(head, tracer) if head else None
    end = loss_cut.time if loss_cut else tracer.time + 1
    named = [(f"block{index}", Cut(each, True)) for index, each in enumerate(starts)]
    named = [each for each in named if each[1].time < end]
    if any(last.end < each.start < end for each in uses):
        named.append(("head", Cut(last, False)))
    has_embeddings = not named or uses[0].start < named[0][1].time
    names = ["embeddings"] * has_embeddings + [name for name, _ in named]
    between = [cut for _, cut in named[not has_embeddings :]]
    if loss and head and loss_cut:
        return Cuts(
            names, [*between, loss_cut], _main_term(loss, _following([head], tracer), tracer)
        )
    return Cuts(names, between, None)


def _is_scalar(event: Event) -> bool:
    return bool(event.outputs) and not any(each.tensor.dim() for each in event.outputs.values())


def _find_head(loss: Value, tracer: Tracer, blocks_end: int) -> Event | None:
    """The last operation that applies a weight to the batch before a term of the loss is made."""
    needed = _leading_to([x.event for x in loss.versions[-1:] if x.event], lambda _: False)
    uses = [each for each in tracer.operations if each.uses and each.key]
    applied = [
        each
        for each in uses
        if each in needed and not _is_scalar(each)
        if each.inputs or any(value.fields for value in each.outputs.values())
    ]
    if late := [each for each in applied if each.start > blocks_end]:
        totals = (x.start for x in _following(late, tracer) if x in needed and _is_scalar(x))
        first = min(totals, default=tracer.time + 1)
        return [each for each in late if each.start < first][-1]
    return next(reversed(applied or uses), None)


def _following(heads: list[Event], tracer: Tracer) -> set[Event]:
    found = set(heads)
    for event in tracer.operations:
        # A source without a key was made out of sight, and may not be listed.
        sources = (x for each in event.sources for x in (each, *each.sources * (not each.key)))
        if event.start > heads[0].start and not found.isdisjoint(sources):
            found.add(event)
    return found


def _cut_before_loss(head: Event, tracer: Tracer) -> Cut:
    """After the largest call around the head that does not reduce its rows yet."""
    totals = [each.start for each in _following([head], tracer) if _is_scalar(each)]
    first = min(totals, default=tracer.time + 1)
    around = [each for each in head.ancestors() if each.module is not None and each.end < first]
    return Cut((around or [head])[-1], False)


def _main_term(loss: Value, following: set[Event], tracer: Tracer) -> tuple[Event, Path] | None:
    """What follows from the head, if a router's loss is added to that."""
    event, sides = loss.versions[-1].event, []
    while event and len(mains := [each for each in event.sources if each in following]) == 1:
        if event.key and event.key[1][0].strip("_") not in ("add", "iadd", "radd"):
            break
        sides += [each for each in event.sources if each not in following]
        event = mains[0]
    if not (sides and event and event.key):
        return None
    of_main = _leading_to([event], lambda _: False)
    choices = [each for each in tracer.operations if each.inputs and _gives_integers(each)]
    routers = _leading_to(choices, lambda each: bool(each.uses))
    if routers.isdisjoint(_leading_to(sides, of_main.__contains__)):
        return None
    return event, next(iter(event.outputs), (TARGET,))


def _gives_integers(event: Event) -> bool:
    return any(each.tensor.dtype == torch.int64 for each in event.outputs.values())


def _leading_to(ends: list[Event], is_first: Callable[[Event], bool]) -> set[Event]:
    found, waiting = set(ends), list(ends)
    while waiting:
        if not is_first(event := waiting.pop()):
            waiting += (new := set(event.sources) - found)
            found |= new
    return found
