"""Capture of layers that check their data, branch on it or need it."""

import ppc
import pytest
import torch
import torch.nn.functional as F
from capturing import JOB, Apply, capture, error_of, linear
from torch import nn


def test_branches_on_the_data():
    def checked(x):
        assert not x.isnan().any()
        return x * 2 if (x > 0).all() else x[x[:, 0] > 0].sum() + x

    assert ppc.compile(capture(linear(), checked), **JOB).proved
    differs = Apply(lambda x: x if x.sum() > 0 else x[:, :4])
    assert "depending on its data" in str(error_of(capture, differs, linear()))
    assert "depends on the data" in str(error_of(capture, lambda x: x[x[:, 0] > 0], linear()))
    assert ppc.compile(capture(linear(), lambda x: x if x.sum().item() > 0 else -x), **JOB).proved
    differs = Apply(lambda x: x if x.sum().item() > 0 else x[:, :4])
    assert "depending on its data" in str(error_of(capture, differs, linear()))


def test_checks_on_the_data_pass_whichever_way_they_are_written():
    def checked(x):
        assert not x.isnan().any()
        assert x.abs().max() < 1e9
        return torch.distributions.Normal(x, x.exp()).rsample()

    assert ppc.compile(capture(linear(), checked), **JOB).proved


def test_a_fault_in_a_branch_on_the_data_is_not_taken_for_a_check():
    weight = torch.ones(16, 16, dtype=torch.float64)
    error = error_of(capture, linear(), lambda x: x @ weight if (x > 0).any() else x)
    assert error.code == "dtype-mismatch"


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([linear(), linear()])

    def forward(self, x):
        output = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            (rows,) = torch.where(x.argmax(-1) % 2 == index)
            if rows.numel() > 0:
                output.index_add_(0, rows, expert(x[rows]))
        return output


def test_skipped_experts_and_a_loss_on_selected_elements():
    model = capture(Experts(), linear(), loss_fn=lambda out, y: F.mse_loss(out[y > 0], y[y > 0]))
    assert model.layers[0].outputs[0].requires_grad
    assert model.costs(8)[0].backward_weight_us > 0
    assert ppc.compile(model, **JOB).proved


@pytest.mark.parametrize("log", [lambda x: f"{x.mean().item():.3f}", lambda x: x.detach().numpy()])
def test_code_that_needs_data_can_step_aside(log):
    error = error_of(capture, linear(), lambda x: (log(x), x)[1])
    assert error.code == "undecided" and "ppc.is_capturing()" in str(error)
    assert capture(linear(), lambda x: x if ppc.is_capturing() else (log(x), x)[1])
    assert not ppc.is_capturing()


@pytest.mark.parametrize("check", [lambda x: x.isfinite().all(), lambda x: not x.isnan().any()])
def test_a_check_on_the_data_does_not_take_the_blame(check):
    def layer(x):
        assert check(x), "NaN in the input"
        return x.flaten()

    assert "flaten" in str(error_of(capture, linear(), layer))


def test_a_branch_that_cannot_unpack_is_no_check():
    def layer(x):
        if not x.any():
            return x
        rows, length, width = x.shape
        return x.view(rows * length, width)

    assert "values to unpack" in str(error_of(capture, linear(), layer))
