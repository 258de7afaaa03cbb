"""What the ranks must agree on before they have a plan."""

import itertools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ppc._cluster import distributed
from ppc._cluster.team import Meeting, Team
from ppc._costs import hardware

_CALLS = itertools.count()


def from_first_rank(make: Callable[[], Any], device: torch.device, seconds: float) -> Any:
    with _meeting(device, seconds) as meeting:
        own = None
        if meeting.rank == 0:
            with meeting.busy():
                own = make()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec")  # PyTorch warns of its own pickles.
            return meeting.decide(own, lambda all_: all_[:1] * len(all_))


def weakest_device(device: torch.device, seconds: float) -> Any:
    with _meeting(device, seconds) as meeting:
        own = hardware.of_device(device)
        return meeting.decide(own, lambda all_: [hardware.weakest(all_)] * len(all_))


def _meeting(device: torch.device, seconds: float) -> AbstractContextManager[Meeting]:
    where = distributed.rendezvous(1, device, seconds)
    team = Team(f"parallelize{next(_CALLS)}", where.rank, where.world, where.store_host, seconds)
    return team.meeting("ppc.parallelize")
