"""Random jobs with default settings give one process's gradient or a ppc.Error, and nothing else.

PPC_PROPERTY_CASES sets how many jobs are drawn, and PPC_PROPERTY_SEED the seed of the first.
"""

import copy
import os
import random

import ppc
import torch
import torch.nn.functional as F
from losses import CLASSES, MIXING, ORDINARY, each_ce, targets
from ppc._base import core
from ranks import run
from torch import nn

FIRST = int(os.environ.get("PPC_PROPERTY_SEED", "0"))
CASES = int(os.environ.get("PPC_PROPERTY_CASES", "12"))
SCHEDULES = [name.lower() for name in core.schedule_names()]
WIDTH, LENGTH = 6, 3

# Each takes a value for each token, and the mask.
STEPS = [
    lambda v, m: v * m,
    lambda v, m: v.tanh() + 1,
    lambda v, m: v.masked_fill(m == 0, 0.5),
    lambda v, m: v.cumsum(1),
    lambda v, m: v.flip(1).t().contiguous().t(),
    lambda v, m: v.softmax(-1),
    lambda v, m: v / (m.sum(1, keepdim=True) + 1),
    lambda v, m: v / m.sum(),
    lambda v, m: v * len(v),
    lambda v, m: v / m.sum(0).clamp(min=1),
    lambda v, m: v - v.mean().detach(),
    lambda v, m: v * m.flip(0),
    lambda v, m: v.cumsum(0),
    lambda v, m: v.t().reshape(v.shape) * m,
    lambda v, m: v + m.mean(),
]
REDUCTIONS = [
    lambda v, m: v.mean(),
    lambda v, m: v.sum(),
    lambda v, m: v.sum(1).mean(0),
    lambda v, m: v.mean(0).sum(),
    lambda v, m: v.amax(1).sum() / v.shape[0],
    lambda v, m: v[m > 0].mean(),
    lambda v, m: v[m > 0].sum(),
    lambda v, m: v.sum() / (m.sum() + 1),
    lambda v, m: v.sum() / m.sum().sqrt(),
    lambda v, m: v.sum() / m.sum().item(),
    lambda v, m: v.mean() * m.sum(),
    lambda v, m: torch.cat([v, 2 * v]).mean(),
    lambda v, m: v.sum() / (len(v) + 1),
    lambda v, m: v[0].mean(),
    lambda v, m: v[1:].sum(),
    lambda v, m: v.amax(0).mean(),
    lambda v, m: v.flatten().logsumexp(0),
    lambda v, m: v.norm(),
    lambda v, m: v[v > 0.5].sum() / (v > 0.5).sum().clamp(min=1),
]
JOINS = [torch.add, torch.add, lambda a, b: 0.3 * a - b / 2 + 1, torch.mul, torch.maximum]


def made_up_loss(draw):
    terms = [
        (draw.choices(STEPS, k=draw.randint(0, 2)), draw.choice(REDUCTIONS))
        for _ in range(draw.randint(1, 2))
    ]
    join = draw.choice(JOINS)

    def term(out, y, steps, reduce):
        values = each_ce(out, y)
        for step in steps:
            values = step(values, y["mask"])
        return reduce(values, y["mask"])

    def loss_fn(out, y):
        values = [term(out, y, *each) for each in terms]
        return join(*values) if len(values) > 1 else values[0]

    return loss_fn


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.norm = kind, nn.LayerNorm(WIDTH)
        self.linear, self.spare = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.requires_grad_(kind != "frozen")

    def forward(self, x):
        if self.kind == "attention":
            return x + F.scaled_dot_product_attention(self.linear(x), x, x, is_causal=True)
        return x + self.linear(self.norm(x)).tanh() if self.kind != "plain" else self.linear(x)


def random_layers(draw):
    kinds = draw.choices(["plain", "residual", "attention", "frozen"], k=draw.randint(2, 4))
    layers = nn.Sequential(
        nn.Embedding(CLASSES, WIDTH), *map(Block, kinds), nn.Linear(WIDTH, CLASSES)
    )
    if draw.random() < 0.5:
        layers[-1].weight = layers[0].weight
    return layers.double()


def random_settings(draw, layers):
    pipeline = draw.choice([1, 2, 2])
    settings = {
        "pipeline": pipeline,
        "micro": draw.randint(1, 3),
        "accumulation": draw.randint(2, 4),
        "schedule": draw.choice(SCHEDULES),
        "recompute": draw.random() < 0.3,
    }
    if settings["schedule"] in ("one_f_one_b", "gpipe", "zb_h1") and pipeline == 2:
        first = draw.randint(1, layers - 1)
        settings["layers_per_stage"] = [first, layers - first]
    return settings


def trains_right(plan_for, layers, loss_fn, shares, seed):
    """Says whether it trained. `shares` has the rows of each replica."""
    generator, reference = torch.Generator().manual_seed(seed), copy.deepcopy(layers)
    x = torch.randint(CLASSES, (sum(shares), LENGTH), generator=generator)
    y = targets(sum(shares), LENGTH, generator)
    try:
        with ppc.Pipeline(plan_for(x, y), layers, loss_fn) as pipe:
            own = {key: each.split(shares)[pipe.data_rank] for key, each in y.items()}
            loss = pipe.train_step(x.split(shares)[pipe.data_rank], own)
            found = {key: each.grad for key, each in pipe.named_parameters()}
    except ppc.Error:
        return False
    expected = loss_fn(reference(x), y)
    expected.backward()
    gradients = {key: each.grad for key, each in reference.named_parameters(remove_duplicate=False)}
    torch.testing.assert_close(
        (loss, found),
        (expected.detach(), {key: gradients[key] for key in found}),
        rtol=1e-6,
        atol=1e-9,
        msg=lambda text: f"seed {seed}: {text}",
    )
    return True


def one_job(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    name = draw.choice([draw.choice([*ORDINARY]), draw.choice([*ORDINARY, *MIXING]), None])
    loss_fn = copy.deepcopy((ORDINARY | MIXING)[name]) if name else made_up_loss(draw)
    layers = random_layers(draw)
    settings = random_settings(draw, len(layers))
    micro, replicas = settings["micro"], 2 // settings["pipeline"]
    shares = [draw.randint(1, micro * settings["accumulation"]) for _ in range(replicas)]
    shares[0] = max(shares[0], 2)

    def plan_for(x, y):
        return ppc.compile(ppc.capture(layers, loss_fn, (x, y), max_rows=3), **settings)

    trained = trains_right(plan_for, layers, loss_fn, shares, seed)
    assert trained or name not in ORDINARY, f"seed {seed}: `{name}` was refused with {settings}"
    return trained


def jobs(rank, seeds):
    return list(map(one_job, seeds))


def test_random_jobs_on_two_ranks():
    seeds = range(FIRST, FIRST + CASES)
    assert any([any(run(2, jobs, seeds[at : at + 4])[0]) for at in range(0, CASES, 4)])


def test_many_more_made_up_losses_on_one_plan():
    """Capture takes most of a job's time, and a plan does not depend on the loss."""
    layers = nn.Sequential(nn.Embedding(CLASSES, CLASSES)).double()
    example = torch.ones(2, LENGTH, dtype=torch.long), targets(2, LENGTH, torch.Generator())
    model = ppc.capture(layers, ORDINARY["mse"], example)
    plan, trained = ppc.compile(model, world_size=1, micro=2, accumulation=4), []
    for seed in range(FIRST, FIRST + 8 * CASES):
        torch.manual_seed(seed)
        layers, loss_fn = (
            nn.Sequential(nn.Embedding(CLASSES, CLASSES)),
            made_up_loss(random.Random(seed)),
        )
        trained.append(trains_right(lambda x, y: plan, layers.double(), loss_fn, [7], seed))
    assert True in trained and False in trained
