"""Decides which nodes one invocation of a per-node launcher, such as torchrun, has to start.

On its own, it starts them all, and further invocations for the same job only wait for it. Once
srun or ssh has put it on a node, it starts that node, after the others have arrived.
"""

import fcntl
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from _ppc_dry import hub, start
from _ppc_dry.launch import cluster

_PATIENCE_S = 60  # since the latest arrival, where nothing tells how many will come


class Request(NamedTuple):
    launcher: str
    place: str | None  # the same for all invocations of a job; None if no other can take part
    least: int  # nodes
    most: int
    node_rank: int | None  # None if the rendezvous hands them out


class Share(NamedTuple):
    job: str
    nodes: int
    own: dict[int, int]  # from the node ranks to start, to the pretended nodes that they run on


def _mismatch(request: Request, what: str, remedy: str) -> NoReturn:
    wanted = f"{request.least}" + (f" to {request.most}" if request.most > request.least else "")
    nodes = "node" if wanted == "1" else "nodes"
    message = f"{request.launcher} expects {wanted} {nodes}, but {what}, so the job would hang"
    cluster.refuse(message, remedy, "world-size-mismatch")


def _refuse_count(request: Request, count: int) -> NoReturn:
    times = "once" if count == 1 else f"{count} times"
    remedy = f"start one {request.launcher} on each node, and give it the number of nodes"
    _mismatch(request, f"is started {times}", remedy)


class _Invocation:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._outer_job = os.environ.get("PPC_DRY_JOB")
        self._outer_tasks = int(os.environ.get("PPC_DRY_TASKS", "1"))
        self._member = {
            "pid": os.getpid(),
            "outer_job": self._outer_job,
            "outer_task": os.environ.get("PPC_DRY_TASK"),
            "node": cluster.own_node() or 0,
            "node_rank": request.node_rank,
        }

    def _siblings(self, meeting: Any) -> list[Any]:
        """The members that the same srun started."""
        members = meeting["members"] if self._outer_job is not None else []
        return [each for each in members if each["outer_job"] == self._outer_job]

    def _belongs_to(self, meeting: Any) -> bool:
        request, siblings = self._request, self._siblings(meeting)
        if request.place is None or meeting["place"] != request.place:
            return False
        if any(each["outer_task"] == self._member["outer_task"] for each in siblings):
            return False  # This task has gone on to its next job.
        is_full = len(meeting["members"]) == meeting["nodes"]
        ranks = [each["node_rank"] for each in meeting["members"]]
        is_taken = request.node_rank is not None and request.node_rank in ranks
        if siblings and is_full:
            _refuse_count(request, max(self._outer_tasks, meeting["nodes"] + 1))
        if siblings and is_taken:
            remedy = "give each its own node rank, such as $SLURM_NODEID, expanded on the node"
            _mismatch(request, f"two of them have node rank {request.node_rank}", remedy)
        is_past = request.node_rank is None and meeting.get("ended", start.began) < start.began
        return not (is_full or is_taken or is_past)

    def arrive(self, meetings: list[Any]) -> int:
        request = self._request
        is_placed = cluster.own_node() is not None
        if is_placed and request.node_rank is not None and request.node_rank >= request.most:
            remedy = "number the nodes from 0, and give the launcher their number"
            _mismatch(request, f"one has node rank {request.node_rank}", remedy)
        found = next((i for i, each in enumerate(meetings) if self._belongs_to(each)), None)
        if found is None:
            is_elastic = is_placed and request.least <= self._outer_tasks <= request.most
            meetings.append(
                {
                    "place": request.place,
                    "job": cluster.new_job_id(request.launcher),
                    "nodes": self._outer_tasks if is_elastic else request.most,
                    "starter": None if is_placed else os.getpid(),
                    "members": [],
                }
            )
            found = len(meetings) - 1
        meetings[found]["members"].append(self._member)
        return found

    def _nobody_else_can_come(self, meetings: list[Any]) -> bool:
        """An srun on all nodes of its allocation has started only launchers that now wait."""
        step, allocation = map(os.environ.get, ("SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES"))
        open_meetings = (each for each in meetings if len(each["members"]) < each["nodes"])
        waiting = sum(len(self._siblings(each)) for each in open_meetings)
        return step == allocation and waiting == self._outer_tasks

    def wait_for_the_others(self, index: int) -> Share:
        arrived, deadline = 0, 0.0
        while True:
            with cluster.shared_list("meetings") as meetings:
                meeting, members = meetings[index], meetings[index]["members"]
            if len(members) == meeting["nodes"]:
                break
            if len(members) > arrived:
                arrived, deadline = len(members), time.monotonic() + _PATIENCE_S
            if self._nobody_else_can_come(meetings) and arrived < self._outer_tasks:
                remedy = "give all nodes the same rendezvous id, port and number of nodes"
                _mismatch(self._request, "its invocations name different rendezvous", remedy)
            if self._nobody_else_can_come(meetings) or time.monotonic() > deadline:
                _refuse_count(self._request, arrived)
            time.sleep(0.02 * min(meeting["nodes"], 50))
        rank = self._request.node_rank
        if rank is None:
            rank = sorted(members, key=lambda each: each["node"]).index(self._member)
        # Slurm would have spread steps that name no node.
        is_spread = len({each["node"] for each in members}) == len(members)
        node = (cluster.own_node() or 0) if is_spread else rank
        return Share(meeting["job"], meeting["nodes"], {rank: node})


def run(request: Request, start_nodes: Callable[[Share], int]) -> int:
    """Calls `start_nodes`, unless another invocation starts this one's. Returns an exit status."""
    invocation = _Invocation(request)
    with cluster.shared_list("meetings") as meetings:
        index = invocation.arrive(meetings)
        meeting = meetings[index]
        running = os.open(os.path.join(hub.folder(), meeting["job"]), os.O_RDWR | os.O_CREAT)
        if meeting["starter"] == os.getpid():
            fcntl.flock(running, fcntl.LOCK_EX)
    try:
        if meeting["starter"] is None:
            return start_nodes(invocation.wait_for_the_others(index))
        if meeting["starter"] != os.getpid():
            fcntl.flock(running, fcntl.LOCK_SH)
            with cluster.shared_list("meetings") as meetings:
                return int(meetings[index].get("status", 1))
        nodes = meeting["nodes"]
        status = start_nodes(Share(meeting["job"], nodes, {node: node for node in range(nodes)}))
        with cluster.shared_list("meetings") as meetings:
            meetings[index].update(status=status, ended=time.monotonic())
        return status
    finally:
        os.close(running)
