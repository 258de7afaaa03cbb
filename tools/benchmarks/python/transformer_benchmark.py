"""Times ppc.parallelize on a Llama beside torch.distributed.pipelining on one cut by hand.

    python transformer_benchmark.py [--device cuda] [--quick]

It starts its two ranks, unless a launcher has. They share a GPU if there is only one. Both sides
have the same weights and partition, run in the same processes, and take turns step by step. It
exits with 1 if their losses or gradients differ.
"""

import argparse
import math
import resource
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import peer
import ppc
import torch
import torch.distributed as dist
from llama import Llama
from ppc._train.runner import Runner
from turns import Side, heading, join, ratio, require_same_gradients, row, say, take_turns

SCHEDULES = "one_f_one_b", "zb_v"
# Its activations are small enough for shared memory.
ON_CPU = Llama(blocks=8, width=512, heads=8, vocabulary=2048, tokens=256, microbatches=4)
ON_CPU_QUICKLY = Llama(blocks=4, width=256, heads=4, vocabulary=2048, tokens=64, microbatches=4)
# It has 0.94 billion parameters, and a step takes about 200 TFLOP.
ON_GPU = Llama(16, 2048, 16, vocabulary=32000, tokens=4096, microbatches=8, dtype=torch.bfloat16)
SHARED_MEMORY = "shared memory"
ROUTES = {"cpu": ("Gloo alone", SHARED_MEMORY), "cuda": ("NCCL",)}


def mailboxes() -> int:
    return Path("/proc/self/maps").read_text().count("/dev/shm/ppc-")


@contextmanager
def no_room_for_mailboxes() -> Iterator[None]:
    """Ranks that connect now use Gloo alone, as they do if /dev/shm is full."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def start(llama: Llama, model: Any, batch: Any, schedule: str, route: str) -> ppc.Pipeline:
    before = mailboxes()
    with no_room_for_mailboxes() if route == "Gloo alone" else nullcontext():
        pipe = ppc.parallelize(
            model,
            example=batch,
            pipeline=2,
            micro=1,
            accumulation=llama.microbatches,
            schedule=schedule,
            layers_per_stage=llama.layers_per_stage(schedule),
            device=model.device,
        )
    assert (mailboxes() > before) == (route == SHARED_MEMORY), "the ranks took another route"
    return pipe


class Stopwatch:
    """Adds up the CPU time of the calls of a class's `forward`."""

    def __init__(self, stack: ExitStack, kind: type) -> None:
        self._seconds = 0.0
        forward = kind.forward  # type: ignore[attr-defined]

        def timed(*arguments: Any, **keywords: Any) -> Any:
            begin = time.thread_time()
            result = forward(*arguments, **keywords)
            self._seconds += time.thread_time() - begin
            return result

        stack.enter_context(mock.patch.object(kind, "forward", timed))

    def take(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        assert seconds > 0
        return seconds


def require_same_results(ours: Side, theirs: Side, dtype: torch.dtype) -> None:
    if theirs.result:
        own, other = float(ours.result), float(torch.stack(theirs.result).mean())
        tolerance = 1e-3 if dtype == torch.bfloat16 else 1e-5
        assert math.isclose(own, other, rel_tol=tolerance), f"the loss is {own}, and not {other}"
    require_same_gradients(ours.model, theirs.model)


def compare(llama: Llama, schedule: str, turns: int, device: torch.device) -> float:
    """Prints a row for each of ppc's routes, and returns the ratio on the first."""
    ids = llama.ids(device)
    batch, sides = {"input_ids": ids, "labels": ids}, []
    with ExitStack() as stack:
        for route in ROUTES[device.type]:
            model = llama.model(device)
            pipe = stack.enter_context(start(llama, model, batch, schedule, route))
            sides.append(Side(model, partial(pipe.train_step, batch)))
        model = llama.model(device)
        step = peer.step_like(pipe.plan, llama.cut_by_hand(model), llama.loss_fn(model), ids, ids)
        theirs = Side(model, step)
        *own_times, their_times = take_turns([*sides, theirs], turns, device)
    for route, own in zip(ROUTES[device.type], own_times, strict=True):
        medians = (f"{statistics.median(each):,.0f}" for each in (own, their_times))
        row(peer.TITLES[schedule], route, *medians, f"{ratio(their_times, own):.2f}")
    for ours in sides:
        require_same_results(ours, theirs, llama.dtype)
    return ratio(their_times, own_times[0])


def report(llama: Llama, turns: int, device: torch.device) -> None:
    routes = ROUTES[device.type]
    say(f"PyTorch {torch.__version__} and ppc train {llama}.")
    heading("Schedule", "ppc sends by", "ppc, ms", "PyTorch, ms", "PyTorch's time over ppc's")
    summary = [f"{peer.TITLES[x]} {compare(llama, x, turns, device):.2f}" for x in SCHEDULES]
    shared = device.type == "cuda" and torch.cuda.device_count() == 1
    where = routes[0] + (" on one shared GPU" if shared else "")
    say(f"\nSame losses and gradients. PyTorch's time over ppc's, by {where}: {', '.join(summary)}")


def report_around_blocks(llama: Llama, turns: int, device: torch.device) -> None:
    """How much longer a step's forward passes spend outside the blocks than the whole model's do.

    It is the mean over the ranks. The blocks' own time is taken out, which leaves little noise.
    """
    ids, whole = llama.ids(device), llama.model(device)
    batch = {"input_ids": ids, "labels": ids}
    heading("Schedule", "Around the blocks, on a rank", "Share of a step")
    for schedule in SCHEDULES:
        extra, steps = torch.zeros(turns, dtype=torch.float64), []
        with ExitStack() as stack:
            blocks, layers = Stopwatch(stack, type(whole.model.layers[0])), Stopwatch(stack, Runner)
            model = llama.model(device)
            pipe = stack.enter_context(start(llama, model, batch, schedule, SHARED_MEMORY))
            side = Side(model, partial(pipe.train_step, batch))
            for turn in range(turns):
                steps += take_turns([side], 1, warm_up=0)[0]
                extra[turn] = layers.take() - blocks.take()
                for one in ids[dist.get_rank() :: dist.get_world_size(), None]:
                    begin = time.thread_time()
                    whole(input_ids=one, labels=one)
                    extra[turn] -= time.thread_time() - begin - blocks.take()
        dist.all_reduce(extra)
        milliseconds = 1000 * float(extra.median()) / dist.get_world_size()
        share = milliseconds / statistics.median(steps)
        row(peer.TITLES[schedule], f"{milliseconds:.1f} ms", f"{share:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=ROUTES, default="cpu")
    parser.add_argument("--quick", action="store_true", help="3 turns; on the CPU, a small model")
    parser.add_argument("--turns", type=int, choices=range(1, 1000), metavar="N", help="default: 5")
    parser.add_argument(
        "--around-blocks",
        action="store_true",
        help="measure instead what it costs to run the model's own forward around the blocks",
    )
    arguments = parser.parse_args()
    if arguments.around_blocks and arguments.device != "cpu":
        parser.error("--around-blocks counts CPU time, so it needs --device cpu")
    device = join(2, arguments.device)
    on_cpu = ON_CPU_QUICKLY if arguments.quick else ON_CPU
    llama = on_cpu if device.type == "cpu" else ON_GPU
    turns = arguments.turns or (3 if arguments.quick else 5)
    (report_around_blocks if arguments.around_blocks else report)(llama, turns, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
