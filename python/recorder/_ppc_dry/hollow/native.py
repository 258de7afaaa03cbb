"""PyTorch's own factories. Frameworks replace those in `torch`, as deepspeed.zero.Init does."""

import torch

native = torch._C._VariableFunctions
