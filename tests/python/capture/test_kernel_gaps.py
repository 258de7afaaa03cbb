"""Where fake kernels and real ones disagree, capture follows the real ones."""

import itertools

import pytest
import torch
from capturing import capture, error_of, linear
from ppc._fakes.kernel_gaps import FakeMode
from torch import nn


def outcome(*arguments):
    try:
        result = torch._grouped_mm(*arguments)
    except RuntimeError:
        return None
    return result.shape, result.stride(), result.dtype


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_grouped_product_is_the_real_one(dtype):
    def factor(rows, columns, groups, by_columns):
        shape = (*groups, columns, rows) if by_columns else (*groups, rows, columns)
        tensor = torch.zeros(shape, dtype=dtype)
        return tensor.mT if by_columns else tensor

    mode, worked = FakeMode(), 0
    groups, orders = [(), (2,)], [False, True]
    for case in itertools.product(groups, groups, orders, orders, [8, 6], [8, 3]):
        left, right, left_order, right_order, inner, columns = case
        given = [factor(8, inner, left, left_order), factor(inner, columns, right, right_order)]
        given += [] if left and right else [torch.tensor([1, 3], dtype=torch.int32)]
        real, fakes = outcome(*given), list(map(mode.from_tensor, given))
        with mode:
            assert outcome(*fakes) == real, case
        worked += real is not None
    assert bool(worked) == (dtype != torch.float64)


class Grouped(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 16, 16, dtype=dtype))

    def forward(self, x):
        offsets = torch.histc(x[:, 0].detach().float(), 4).cumsum(0, dtype=torch.int32)
        return torch._grouped_mm(x.float(), self.weight, offsets)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_grouped_product_costs_what_one_product_does(autocast):
    model = capture(linear(), Grouped(), nn.Linear(16, 16, bias=False), linear(), autocast=autocast)
    grouped, plain = model.costs(8)[1:3]
    assert grouped.backward_weight_us == plain.backward_weight_us > 0
    assert grouped.memory.backward.bytes >= 4 * 16 * 16 * 4
    assert error_of(capture, linear(), Grouped(torch.bfloat16)).code == "dtype-mismatch"
