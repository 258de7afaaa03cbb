"""Where this process is in its job."""

import torch

rank = 0
steps_done = 0
steps_at_forward = 0  # those done when the model was last called
module_depth = 0  # of the calls of modules that are under way
in_optimizer = False
is_capturing = False  # a CUDA graph, whose results are not those of its replays
has_run_backward = False  # since the model was last called


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
