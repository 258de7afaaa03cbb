"""The fine-tuning sample, whose pipeline takes the GPU, follows one process on the CPU."""

from split.test_finetune import (  # noqa: F401
    expected,
    model,
    test_it_follows_one_process,
    test_killed_and_resumed_with_replicas_it_continues_the_curve,
)
