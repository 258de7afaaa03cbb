"""Trains one family's tiny model on real ranks, and judges it against one process."""

import copy
import traceback
import warnings
from dataclasses import dataclass, field

import ppc
import torch
import transformers
from families import tiny
from ranks import Failure, outcomes

MICRO = 2
TOLERANCE = 1e-4
# A gradient that should vanish, as a key's bias does, holds only the rounding of the larger ones.
ROUNDING = 1e-6
# Of the ranks' verdicts, the one that comes first here counts.
VERDICTS = ("WRONG", "failed", "not built", "refused", "matches")


@dataclass
class Verdict:
    kind: str
    detail: str = ""
    elsewhere: set[str] = field(default_factory=set)  # the parameters that a rank does not hold


class Mismatch(Exception):
    pass


def microbatches(batch):
    return [
        {
            name: each[row : row + MICRO] if torch.is_tensor(each) else each
            for name, each in batch.items()
        }
        for row in range(0, len(batch["labels"]), MICRO)
    ]


def plain_loss(model, batch):
    """A router's loss mixes the rows, so it is taken for each microbatch, and weighed."""
    output = model(**batch)
    if getattr(output, "aux_loss", None) is None:
        return output.loss
    parts = microbatches(batch)
    counts = [int((part["labels"][:, 1:] != tiny.IGNORED).sum()) for part in parts]
    losses = [model(**part).loss * count for part, count in zip(parts, counts, strict=True)]
    return sum(losses) / sum(counts)


def gradients(model):
    """By every name of a parameter. None counts as zero."""
    return {
        name: torch.zeros_like(each) if each.grad is None else each.grad.clone()
        for name, each in model.named_parameters(remove_duplicate=False)
    }


def plain_step(model, batch):
    model.zero_grad()
    loss = plain_loss(model, batch)
    loss.backward()
    return loss.item(), gradients(model)


def compare_losses(what, loss, expected):
    if not abs(loss - expected) <= TOLERANCE:
        raise Mismatch(f"{what}: the loss is {loss:.6f}, and should be {expected:.6f}")


def compare_steps(what, step, expected):
    """A tiny model's gradients are small, so the tolerance shrinks with each one's size."""
    compare_losses(what, step[0], expected[0])
    sizes = {name: float(each.abs().max()) for name, each in expected[1].items() if each.numel()}
    for name, gradient in step[1].items():
        allowed = min(TOLERANCE * sizes.get(name, 0) + ROUNDING * max(sizes.values()), TOLERANCE)
        error = (gradient - expected[1][name]).abs()
        if gradient.shape != expected[1][name].shape or not (error <= allowed).all():
            raise Mismatch(
                f"{what}: the gradient of {name} is off by {error.max():.2g} in {sizes[name]:.2g}"
            )


class Reference:
    """What plain PyTorch gives. Making one fails if that is not finite and repeatable."""

    def __init__(self, name):
        self.model, self.example = tiny.build(name)
        self.batches = {
            "the example": self.example,
            "a short batch": tiny.batch_for(name, [7, 10, 4]),
        }
        model = copy.deepcopy(self.model)
        self.steps = {what: plain_step(model, batch) for what, batch in self.batches.items()}
        for what, batch in self.batches.items():
            compare_steps(
                f"plain PyTorch, twice on {what}", plain_step(model, batch), self.steps[what]
            )
        with torch.no_grad():
            self.eval_loss = plain_loss(model.eval(), self.example).item()

    def missing_from(self, pipe):
        """A tied parameter may be held under any of its names."""
        named = dict(self.model.named_parameters(remove_duplicate=False))
        held = {named[name] for name, _ in pipe.named_parameters()}
        return {name for name, each in named.items() if each not in held}


def end_of(text):
    return "\n".join(text.strip().splitlines()[-14:])


def judge(reference, schedule, world):
    try:
        pipe = ppc.parallelize(
            copy.deepcopy(reference.model),
            example=reference.example,
            pipeline=world,
            micro=MICRO,
            accumulation=2,
            schedule=schedule,
        )
    except ppc.Error as error:
        return Verdict("refused", str(error))
    with pipe:  # All steps come first, or a rank that finds a fault would leave the others.
        steps = {}
        for what, batch in reference.batches.items():
            pipe.zero_grad()
            steps[what] = float(pipe.train_step(batch)), gradients(pipe)
        eval_loss = float(pipe.eval_step(reference.example))
    try:
        for what, step in steps.items():
            compare_steps(what, step, reference.steps[what])
        compare_losses("evaluation", eval_loss, reference.eval_loss)
    except Mismatch as error:
        return Verdict("WRONG", str(error))
    return Verdict("matches", elsewhere=reference.missing_from(pipe))


def on_rank(rank, name, schedules, world):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    try:
        reference = Reference(name)
    except Exception:
        return [Verdict("not built", end_of(traceback.format_exc()))] * len(schedules)
    return [judge(reference, schedule, world) for schedule in schedules]


def combine(verdicts):
    worst = min(verdicts, key=lambda each: VERDICTS.index(each.kind))
    if worst.kind == "refused" and any(each.kind != "refused" for each in verdicts):
        return Verdict("failed", f"only some ranks refused: {worst.detail}")
    if nowhere := set.intersection(*(each.elsewhere for each in verdicts)):
        return Verdict("WRONG", f"no rank holds {', '.join(sorted(nowhere))}")
    return Verdict(worst.kind, worst.detail)


def try_family(name, schedules, world=2):
    """The verdict for each schedule."""
    try:
        results = outcomes(world, on_rank, name, schedules, world)
    except AssertionError:
        return [Verdict("failed", "a rank did not finish in time")] * len(schedules)
    if failures := [each for each in results if isinstance(each, Failure)]:
        cause = min(failures, key=lambda each: each.kind == "Error")  # The others only heard of it.
        return [Verdict("failed", end_of(cause.traceback or cause.kind))] * len(schedules)
    return [combine(verdicts) for verdicts in zip(*results, strict=True)]
