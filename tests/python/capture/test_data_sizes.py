"""Sizes inside a layer may depend on the data, as long as those of its output do not."""

import copy

import ppc
import pytest
import torch
from capturing import SEQUENCES, capture, error_of, linear, mean
from torch import nn


def by_nonzero(experts, x, top):
    output = torch.zeros_like(x)
    for index, expert in enumerate(experts):
        rows = (top == index).nonzero().squeeze(1)
        if len(rows) == 0:
            continue
        output[rows] = expert(x[rows])
    return output


def by_mask(experts, x, top):
    output = torch.zeros_like(x)
    for index, expert in enumerate(experts):
        if (mask := top == index).any():
            output[mask] += expert(x[mask])
    return output


def by_split(experts, x, top):
    order = top.argsort()
    parts = x[order].split(torch.bincount(top, minlength=len(experts)).tolist())
    joined = torch.cat([expert(part) for expert, part in zip(experts, parts, strict=True)])
    return torch.zeros_like(x).index_copy(0, order, joined)


def by_counts(experts, x, top):
    order, counts = top.argsort(), torch.bincount(top, minlength=len(experts))
    parts, start = [], 0
    for index, expert in enumerate(experts):
        count = int(counts[index])
        if count > 0:
            parts.append(expert(x[order[start : start + count]]))
        start += count
    return torch.cat(parts)[order.argsort()] if parts else x


def by_unique(experts, x, top):
    output = torch.zeros_like(x)
    for index in top.unique().tolist():
        (rows,) = torch.where(top == index)
        output.index_add_(0, rows, experts[index](x[rows]))
    return output


def in_sorted_order(experts, x, top):
    parts = x[top.argsort()].split([int((top == index).sum()) for index in range(len(experts))])
    return torch.cat([expert(part) for expert, part in zip(experts, parts, strict=True)])


class Experts(nn.Module):
    def __init__(self, dispatch):
        super().__init__()
        self.dispatch, self.router = dispatch, nn.Linear(16, 4)
        self.experts = nn.ModuleList(linear() for _ in range(4))

    def forward(self, x):
        tokens = x.flatten(0, -2)
        weight, top = self.router(tokens).softmax(-1).max(-1)
        return (self.dispatch(self.experts, tokens, top) * weight[:, None]).view_as(x)


def eager_mixtral():
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(
        hidden_size=16,
        intermediate_size=16,
        num_local_experts=4,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_hidden_layers=1,
        vocab_size=9,
        initializer_range=0.5,
        experts_implementation="eager",
    )
    return transformers.MixtralModel(config).layers[0].mlp


@pytest.mark.parametrize(
    ("dispatch", "is_bounded"),
    [
        (by_nonzero, True),
        (by_mask, True),
        (by_split, False),
        (by_counts, False),
        (by_unique, False),
        (in_sorted_order, False),
        (None, False),
    ],
)
def test_experts_train_as_in_one_process(dispatch, is_bounded):
    torch.manual_seed(0)
    layers = nn.Sequential(linear(), Experts(dispatch) if dispatch else eager_mixtral(), linear())
    model = capture(*layers, loss_fn=mean, **SEQUENCES)
    assert model.layers[1].outputs[0].shape == ("b", "s", "16")
    assert not model.layers[1].refusals and model.eval_fault is None
    assert (model.costs(8)[1].memory is not None) == is_bounded
    assert "int" not in globals()

    reference, x = copy.deepcopy(layers), torch.randn(4, 5, 16)
    expected = torch.stack([reference(each).mean() for each in x.chunk(2)]).mean()
    expected.backward()
    plan = ppc.compile(model, world_size=1, micro=2, accumulation=2, schedule="zb_v")
    with ppc.Pipeline(plan, layers, mean) as pipe:
        torch.testing.assert_close(pipe.train_step(x, None), expected.detach())
    for ours, theirs in zip(layers.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_a_selection_that_is_put_together_again_has_the_size_of_the_whole():
    model = capture(linear(), lambda x: in_sorted_order([abs, abs], x, x.argmax(1) % 2), linear())
    assert model.layers[1].outputs[0].shape == ("b", "16")


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: x[:, : max(int(x.argmax()), 12)],
        lambda x: x[: len(x[x > 0])],
        lambda x: torch.stack([x * each for each in x.argmax(1).unique()]),
        lambda x: torch.stack([x for _ in range(x.argmax() + 1)]),
        lambda x: x.new_tensor(x.argmax(1).bincount(minlength=4).tolist()),
        lambda x: torch.stack([x for _ in x.argmax(1).unique()]) if x.any() else x[None],
    ],
)
def test_an_output_whose_size_depends_on_the_data_is_still_refused(layer):
    assert (
        "data"
        in error_of(capture, linear(), layer, lambda x: x * 2, loss_fn=mean).diagnostics[0].message
    )


def test_a_fault_in_a_loop_over_the_data_is_found():
    layer = Experts(by_unique)
    layer.experts.double()
    assert error_of(capture, linear(), layer).code == "dtype-mismatch"


@pytest.mark.parametrize("count", [lambda mask: int(mask.sum()), lambda mask: len(mask[mask])])
def test_a_loss_may_divide_by_such_a_number(count):
    def loss_fn(output, y):
        return (output - y)[y > 0].square().sum() / count(y > 0)

    layers, (x, y) = nn.Sequential(linear(), linear()), torch.randn(2, 8, 16)
    expected = loss_fn(layers(x), y).detach()
    plan = ppc.compile(capture(*layers, loss_fn=loss_fn), world_size=1, micro=2, accumulation=4)
    with ppc.Pipeline(plan, layers, loss_fn) as pipe:
        torch.testing.assert_close(pipe.train_step(x, y), expected)
