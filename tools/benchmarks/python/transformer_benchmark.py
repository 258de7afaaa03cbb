"""Times ppc.parallelize on a Llama beside torch.distributed.pipelining on one cut by hand.

    torchrun --standalone --nproc-per-node 2 transformer_benchmark.py

Both have the same partition, run in the same processes, and take turns step by step. It also
measures what it costs to run the model's own forward around the blocks. It exits with 1 if a
target is missed, or if the two do not compute the same gradients.
"""

import argparse
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import ppc
import torch
import torch.distributed as dist
import transformers
from ppc._train.runner import Runner
from python_benchmark import milliseconds, pytorch_step, require_same_gradients, say
from torch import nn

BLOCKS, WIDTH, TOKENS, VOCABULARY = 8, 512, 256, 2048
MICROBATCHES = 4  # of one row, whose activations are small enough for shared memory
# The embeddings and the head are layers too.
PARTITIONS = {"one_f_one_b": [5, 5], "zb_v": [3, 2, 2, 3]}
LOWEST_RATIO = 0.97  # No slower, as far as the median of a few turns can tell.
MOST_AROUND_BLOCKS = 0.02
FORWARD_TURNS = 15
CPU = torch.device("cpu")


def llama() -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=BLOCKS,
        hidden_size=WIDTH,
        intermediate_size=1376,
        num_attention_heads=8,
        vocab_size=VOCABULARY,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def tokens() -> torch.Tensor:
    torch.manual_seed(1)
    return torch.randint(VOCABULARY, (MICROBATCHES, TOKENS))


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, block: nn.Module, rotation: Any) -> None:
        super().__init__()
        self.block = block
        self.rotation = rotation

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.block(hidden, position_embeddings=self.rotation)


def cut_by_hand(whole: Any) -> list[nn.Module]:
    """It does the least that it can: no mask is built, and the rotations are computed once."""
    inner = whole.model
    rotation = inner.rotary_emb(torch.zeros(()), torch.arange(TOKENS)[None])
    blocks = [Block(block, rotation) for block in inner.layers]
    return [inner.embed_tokens, *blocks, nn.Sequential(inner.norm, whole.lm_head)]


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


def start(model: nn.Module, batch: Any, schedule: str, shared_memory: bool) -> ppc.Pipeline:
    before = mailboxes()
    with nullcontext() if shared_memory else no_room_for_mailboxes():
        pipe = ppc.parallelize(
            model,
            example=batch,
            pipeline=2,
            micro=1,
            accumulation=MICROBATCHES,
            schedule=schedule,
            layers_per_stage=PARTITIONS[schedule],
            device=CPU,
        )
    assert (mailboxes() > before) == shared_memory, "the ranks took the other transport"
    return pipe


def take_turns(schedule: str, steps: int) -> list[list[float]]:
    """Each turn's milliseconds: of ppc with shared memory, of ppc without it, and of PyTorch."""
    ids, models = tokens(), [llama() for _ in range(3)]
    batch, theirs = {"input_ids": ids, "labels": ids}, models[2]
    with ExitStack() as stack:
        pipes = [stack.enter_context(start(models[i], batch, schedule, i == 0)) for i in range(2)]
        loss_fn = partial(theirs.loss_function, vocab_size=VOCABULARY)
        sides: list[Callable[[], object]] = [partial(pipe.train_step, batch) for pipe in pipes]
        sides.append(pytorch_step(pipes[0].plan, cut_by_hand(theirs), loss_fn, ids, ids))
        turns = [
            [milliseconds(step, [model], CPU) for step, model in zip(sides, models, strict=True)]
            for _ in range(1 + steps)
        ]
    for ours in models[:2]:
        require_same_gradients([ours], [theirs])
    return turns[1:]


def compare(schedule: str, steps: int) -> tuple[bool, float]:
    """Whether ppc keeps up, and its shortest median step."""
    *ours, theirs = zip(*take_turns(schedule, steps), strict=True)
    all_met = True
    for transport, own in zip(("shared memory", "Gloo alone"), ours, strict=True):
        ratio = statistics.median(other / each for each, other in zip(own, theirs, strict=True))
        times = f"{statistics.median(own):8.0f} {statistics.median(theirs):11.0f}"
        row = f"{schedule:12} {transport:14} {times} {ratio:6.2f}"
        say(row if ratio >= LOWEST_RATIO else f"{row}  MISSED {LOWEST_RATIO}")
        all_met &= ratio >= LOWEST_RATIO
    return all_met, min(map(statistics.median, ours))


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


def milliseconds_around_blocks(schedule: str) -> float:
    """How much longer a step's forward passes spend outside the blocks than the whole model's do.

    It is the mean over the ranks. The blocks' own time is taken out, which leaves little noise.
    """
    ids, whole = tokens(), llama()
    batch = {"input_ids": ids, "labels": ids}
    turns = torch.zeros(FORWARD_TURNS, dtype=torch.float64)
    with ExitStack() as stack:
        blocks, layers = Stopwatch(stack, type(whole.model.layers[0])), Stopwatch(stack, Runner)
        pipe = stack.enter_context(start(llama(), batch, schedule, True))
        for turn in range(FORWARD_TURNS):
            pipe.train_step(batch)
            turns[turn] = layers.take() - blocks.take()
            for row in ids[dist.get_rank() :: dist.get_world_size(), None]:
                begin = time.thread_time()
                loss = whole(input_ids=row, labels=row).loss
                turns[turn] -= time.thread_time() - begin - blocks.take()
                loss.backward()
    dist.all_reduce(turns)
    return 1000 * float(turns.median()) / int(dist.get_world_size())


def report_forward(schedule: str, step_milliseconds: float) -> bool:
    extra = milliseconds_around_blocks(schedule)
    share = extra / step_milliseconds
    line = f"{schedule:12} around the blocks: {extra:.1f} ms a rank, {share:.2%} of a step"
    say(line if share < MOST_AROUND_BLOCKS else f"{line}  MISSED {MOST_AROUND_BLOCKS:.0%}")
    return share < MOST_AROUND_BLOCKS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=7, help="timed turns on each schedule")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    say(f"Llama: {BLOCKS} blocks of width {WIDTH}, {MICROBATCHES} microbatches of {TOKENS} tokens")
    say(f"{'schedule':12} {'ppc sends by':14} {'ppc ms':>8} {'PyTorch ms':>11} {'ratio':>6}")
    met, steps = zip(*(compare(each, arguments.steps) for each in PARTITIONS), strict=True)
    are_cheap = list(map(report_forward, PARTITIONS, steps))
    dist.destroy_process_group()
    return 0 if all(met) and all(are_cheap) else 1


if __name__ == "__main__":
    sys.exit(main())
