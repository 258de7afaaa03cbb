"""Measures the peak of live tensors on the CPU, from the allocator's own records."""

import gc
import itertools

import ppc
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves, tree_map


def next_token(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def gpt(rows, vocabulary=4000, width=64, length=128, blocks=2, dropout=0.0, tied=False):
    def block():
        return nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, batch_first=True)

    layers = [nn.Embedding(vocabulary, width), *(block() for _ in range(blocks))]
    layers.append(nn.Linear(width, vocabulary))
    if tied:
        layers[-1].weight = layers[0].weight
    return layers, next_token, *torch.randint(vocabulary, (2, rows, length))


def cnn(rows, width=32, side=32):
    def block(given, made, stride=1):
        convolution = nn.Conv2d(given, made, 3, stride, 1)
        return nn.Sequential(convolution, nn.BatchNorm2d(made), nn.ReLU(inplace=True))

    layers = [block(3, width), block(width, width), nn.MaxPool2d(2), block(width, 2 * width, 2)]
    layers.append(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 10)))
    return layers, F.cross_entropy, torch.randn(rows, 3, side, side), torch.randint(10, (rows,))


def mlp(rows, width=512):
    layers = [nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(4)]
    return layers, nn.MSELoss(), *torch.randn(2, rows, width)


def captured(job, **options):
    layers, loss_fn, x, y = job
    return ppc.capture(layers, loss_fn, tree_map(lambda each: each[:2], (x, y)), **options)


def peaks(model, job, evaluates=False, **settings):
    """This rank's proved peak, its measured one, and the part of both that is the batch."""
    layers, loss_fn, x, y = job
    settings = {"accumulation": 4, "pipeline": 2, **settings}
    settings["micro"] = len(x) // settings["accumulation"]
    proved = ppc.compile(model, **settings).simulate().peak_bytes
    plan = ppc.compile(model, memory_bytes=max(proved), **settings)
    assert any(line.startswith("the peak") for line in plan.proved), plan.assumed
    # What was allocated before the recording must not be freed in it: an earlier case's tensors,
    # or the weights of other ranks' layers.
    gc.collect()
    originals = [each.detach() for layer in layers for each in layer.state_dict().values()]
    with record() as recording, ppc.Pipeline(plan, layers, loss_fn) as pipe:
        optimizer = torch.optim.AdamW(pipe.parameters(), fused=True)
        for _ in range(2):
            pipe.train_step(x, y)
            optimizer.step()
            optimizer.zero_grad()
        if evaluates:
            pipe.eval_step(x, y)
        weights = sum(each.nbytes for each in (*pipe.parameters(), *pipe.buffers()))
    del originals
    rank = pipe.pipeline_rank
    ends = zip((x, y), (plan.stages[0], plan.stages[-1]), strict=True)
    data = sum(e.nbytes for end, stage in ends if stage.rank == rank for e in tree_leaves(end))
    return plan.simulate().peak_bytes[rank], weights + data + rise(recording), data


def record():
    return profile(activities=[ProfilerActivity.CPU], profile_memory=True)


def levels(recording, since=None):
    """The bytes that were allocated in the recording and are still live, after each change."""
    events = sorted(recording.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    start = next((each.start_ns() for each in events if each.name() == since), 0)
    changes = [each for each in events if each.name() == "[memory]"]
    sums = itertools.accumulate(each.nbytes() for each in changes)
    return [level for each, level in zip(changes, sums, strict=True) if each.start_ns() >= start]


def rise(recording):
    return max(levels(recording), default=0)
