"""Collectives that agree in type, and meet from different source lines."""

import pytest
from test_trace import Job

ZEROS = "/lib/site-packages/torch/distributed/algorithms/join.py"


def warnings_for(ppc, *ranks, op="all_reduce"):
    """A call is its line, or its lines from the innermost out, or those with further fields."""
    job = Job(ppc, len(ranks))
    for rank, calls in zip(job.ranks, ranks, strict=True):
        rank.group("1", range(job.world))
        for site, call in enumerate(calls, 20):
            lines, fields = call if isinstance(call, tuple) else (call, {})
            file = fields.get("file", f"/node-{rank.rank}/train.py")
            frames = [
                {"file": file, "line": line, "function": "f"}
                for line in (lines if isinstance(lines, list) else [lines])
            ]
            rank.add("site", id=site, frames=frames)
            rank.call(op, None if op == "barrier" else [1], site, **fields)
    job.save()
    report = ppc.json("verify", "trace")
    assert any("can be swapped unseen" in line for line in report["assumed"])
    excused = any("different lines" in line for line in report["assumed"])
    assert excused == bool(report["diagnostics"])
    assert {each["code"] for each in report["diagnostics"]} <= {"collective-mismatch"}
    return [each["message"] for each in report["diagnostics"]]


@pytest.mark.parametrize(
    "first, second",
    [
        ([3, 3, 4, 4], [3, 4, 4, 4]),  # one more validation batch
        ([3, 4], [4, 3]),
        ([[9, 3], [9, 3], [9, 4]], [[9, 3], [9, 4], [9, 4]]),  # through one helper
        ([[3, 7], [4, 8]], [[4, 10], [3, 11]]),  # two helpers, called in another order
        ([3, 4, 5, 3, 4, 5], [4, 5, 3, 4, 5, 3]),  # One slip shifts all that follows.
        ([3, 4, 5, 3, 4], [4, 3, 5, 4, 3]),  # Every step repeats it.
    ],
)
def test_ranks_that_are_out_of_step_are_reported_once(ppc, first, second):
    assert warnings_for(ppc, first, second) == [
        "rank 0 enters an all_reduce of f32[1] from train.py:3, but rank 1 meets it from train.py:4"
    ]


def test_the_two_ranks_are_found_among_others(ppc):
    (warning,) = warnings_for(ppc, [7, 7], [3, 3], [3, 4], [4, 3])
    assert warning.startswith("rank 2 enters") and "rank 3 meets" in warning


@pytest.mark.parametrize(
    "first, second",
    [
        ([3, 3, 5], [4, 4, 5]),  # if rank == 0
        ([3, 3], [3, 4]),  # Only one rank runs both.
        ([[9, 3], [9, 5]], [[9, 4], [9, 5]]),  # a helper in each branch
        ([[9, 3], [9, 5]], [4, [9, 5]]),  # a wrapper on one rank
        ([3, (4, {"group": 1})], [4, (3, {"group": 1})]),  # a line for each neighbour
        ([3, (4, {"file": ZEROS})], [(4, {"file": ZEROS}), 3]),
    ],
)
def test_lines_that_are_meant_to_meet(ppc, first, second):
    assert warnings_for(ppc, first, second) == []


def test_ranks_may_take_turns_to_be_the_root(ppc):
    def broadcasts(roots, *ranks):
        calls = [zip(lines, ({"root": root} for root in roots), strict=True) for lines in ranks]
        return warnings_for(ppc, *map(list, calls), op="broadcast")

    assert broadcasts([0, 1], [3, 4], [4, 3]) == []
    assert len(broadcasts([0, 0], [3, 4], [4, 3])) == 1


def test_barriers_have_nothing_to_mix_up(ppc):
    assert warnings_for(ppc, [3, 4], [4, 3], op="barrier") == []
