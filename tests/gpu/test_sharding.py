"""Three steps of `ppc.parallelize` with sharded weights follow one process on the CPU."""

import pytest
from on_device import device
from ranks import run
from spread import jobs

LAYOUTS = {
    "zero": (jobs.llama, {"zero": 3}),
    "tensor": (jobs.llama, {"tensor": 2}),
    "expert": (jobs.mixtral, {"expert": 2}),
}


def largest_difference(rank, layout):
    make, options = LAYOUTS[layout]
    pipe, reference = jobs.start(make(), **options)
    with pipe:
        assert {each.device for each in pipe.parameters()} == {device()}
        jobs.train(pipe, reference)
        jobs.assert_same_evaluation(pipe, reference)
    jobs.assert_same_weights(pipe, reference)
    state = pipe.full_state_dict()
    if rank == 0:
        return max(
            float((state[name] - x).abs().max()) for name, x in reference.state_dict().items()
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_three_steps_match_one_process(layout, figure):
    figure("4 ranks, 3 steps; weights off by {:.0e}", run(4, largest_difference, layout)[0])
