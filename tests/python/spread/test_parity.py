"""Each way to shard, beside one process. `tools/dev sweep-sharding` runs every combination."""

import os
import warnings

import pytest
import ranks
from spread import jobs

LAYOUTS = {
    **{f"zero{stage}": (4, {"zero": stage}) for stage in (1, 2, 3)},
    "tensor": (4, {"tensor": 2}),
    "sequence": (4, {"tensor": 2, "sequence_parallel": True}),
    "expert": (4, {"expert": 2}),
    "tensor-zero3": (8, {"tensor": 2, "zero": 3}),
    "tensor-expert-zero3": (8, {"tensor": 2, "expert": 2, "zero": 3}),
}
EVERY = [
    (model, layout, schedule)
    for model in ("llama", "mixtral")
    for layout in LAYOUTS
    for schedule in ("one_f_one_b", "zb_v")
    if model == "mixtral" or "expert" not in layout
]
USUAL = [
    ("llama", "zero2", "zb_v"),
    ("llama", "sequence", "zb_v"),
    ("mixtral", "expert", "zb_v"),
    ("llama", "tensor-zero3", "one_f_one_b"),
]


def compare(rank, model, options):
    if model == "llama":  # A backward pass that cannot be split gives a warning.
        warnings.filterwarnings("error", ".*cannot be split.*")
    pipe, reference = jobs.start(getattr(jobs, model)(), **options)
    with pipe:
        jobs.train(pipe, reference)
        jobs.assert_same_evaluation(pipe, reference)
    jobs.assert_same_weights(pipe, reference)


@pytest.mark.parametrize(
    ("model", "layout", "schedule"), EVERY if os.environ.get("PPC_SWEEP") else USUAL
)
def test_three_steps_match_one_process(model, layout, schedule):
    world, options = LAYOUTS[layout]
    ranks.run(world, compare, model, {**options, "schedule": schedule})
