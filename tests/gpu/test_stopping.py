"""A failure stops the other ranks, whose NCCL kernels are waiting on the GPU."""

from train.test_failures import (  # noqa: F401
    test_an_exception_keeps_its_traceback,
    test_ctrl_c_ends_a_wait,
)
