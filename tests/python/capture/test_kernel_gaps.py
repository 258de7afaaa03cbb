"""Where fake kernels and real ones disagree, capture follows the real ones."""

import itertools

import ppc
import pytest
import torch
from capturing import JOB, X, Y, capture, error_of, linear, mean
from ppc._fakes import fake_ops, kernel_gaps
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


def unpacks_its_rows(x):
    first, second = x
    return torch.stack([second, first])


def takes_plain_tensors(x):
    hidden, scale = (x, 2) if type(x) is torch.Tensor else x
    return hidden * scale


def test_what_runs_for_the_example_is_no_arity_mismatch():
    model = capture(linear(), unpacks_its_rows, linear(), example=(X[:2], Y[:2]))
    assert ppc.compile(model, **JOB | {"micro": 2}, last_batch="drop").proved
    assert error_of(ppc.compile, model, **JOB, last_batch="drop").code == "shape-mismatch"
    error = error_of(capture, linear(), takes_plain_tensors, linear())
    assert error.code == "undecided" and "runs on real tensors" in str(error)


@pytest.mark.parametrize("width", [16, 1 << 16])
def test_a_fake_kernel_that_is_too_strict_is_named(monkeypatch, width):
    def strict(first, second):
        raise RuntimeError("expected another dtype")

    monkeypatch.setitem(kernel_gaps._KERNELS, torch.ops.aten.mm.default, strict)
    with torch.device("meta"):
        layers = (lambda x: x.repeat(1, width // 16)), nn.Linear(width, width, bias=False)
    error = error_of(capture, *layers, loss_fn=mean)
    assert error.code == "undecided" and "runs `aten.mm.default` on real tensors" in str(error)
    assert error_of(capture, layers[0], layers[1].double(), loss_fn=mean).code == "dtype-mismatch"


def test_an_operator_without_a_fake_kernel_is_not_the_layers_fault():
    @torch.library.custom_op("ppc_tests::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    error = error_of(capture, halve, linear())
    assert error.code == "undecided" and "ppc_tests.halve" in str(error)


def test_the_real_kernel_has_the_last_word_on_a_rule_for_dtypes(monkeypatch):
    monkeypatch.setitem(fake_ops._SAME_DTYPE, torch.ops.aten.mul, (0, 1))
    model = capture(linear(), lambda x: x * x.half(), linear())
    assert str(model.layers[1].outputs[0]) == "f32[b, 16]"
