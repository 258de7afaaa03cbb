"""Small layers and a small job, for the tests of capture and compile."""

import ppc
import pytest
import torch
import torch.nn.functional as F
from torch import nn

# A rank imports this file before it is seeded.
_GENERATOR = torch.Generator().manual_seed(1234)
X, Y = (torch.randn(32, 16, generator=_GENERATOR) for _ in range(2))
JOB = {"world_size": 2, "pipeline": 2, "micro": 8, "accumulation": 4}
S = ppc.Dim("s", 1, 128)
SEQUENCES = {
    "example": (torch.randn(4, 10, 16, generator=_GENERATOR), None),
    "dynamic": {"x": {1: S}},
}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def linear():
    return nn.Linear(16, 16)


def mean(output, y):
    return output.mean()


def capture(*layers, loss_fn=F.mse_loss, example=(X, Y), **options):
    layers = [each if isinstance(each, nn.Module) else Apply(each) for each in layers]
    return ppc.capture(layers, loss_fn, example, **options)


def error_of(action, *arguments, **keywords):
    with pytest.raises(ppc.Error) as raised:
        action(*arguments, **keywords)
    return raised.value
