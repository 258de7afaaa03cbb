"""A failure stops the other ranks, whose NCCL kernels are waiting on the GPU."""

import os
import signal
import time

import ppc
import pytest
import torch
from on_device import device
from ranks import outcomes
from train.test_failures import (  # noqa: F401
    test_an_exception_keeps_its_traceback,
    test_ctrl_c_ends_a_wait,
)
from train.test_pipeline import batch, blocks, pipeline

# The first step loads cuBLAS, which must not pass for a freeze.
TIMEOUT = 30 if torch.cuda.device_count() else 5


def loses_its_peer(rank, how, done):
    """Rank 1 fails in the middle of a step. Rank 0 returns whom it blames, and how soon."""

    def fail(*_):
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        while not done.exists():
            time.sleep(0.05)

    layers = blocks()
    pipe = pipeline(layers, options={"timeout": TIMEOUT})
    pipe.train_step(*batch())
    layers[3].register_forward_hook(fail)
    start = time.monotonic()
    with pytest.raises(ppc.Error) as raised:
        pipe.train_step(*batch())
    torch.get_device_module(device()).synchronize()  # It would hang on a kernel that still waits.
    done.touch()
    return raised.value.culprit, time.monotonic() - start


@pytest.mark.parametrize(
    ("how", "limit"), [("killed", TIMEOUT), ("stuck", 2 * TIMEOUT)], ids=["killed", "stuck"]
)
def test_the_rank_is_named(how, limit, tmp_path, figure):
    """The first breaks NCCL's connections. The second leaves them, so only an abort helps."""
    survivor, _ = outcomes(2, loses_its_peer, how, tmp_path / "done")
    assert isinstance(survivor, tuple), survivor.traceback
    culprit, seconds = survivor
    assert culprit == 1
    figure(f"a {how} rank was named in {{:.1f}} s", seconds)
    assert seconds < limit
