"""The split backward pass on graphs that Python modules make, against Tensor.backward."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

torch.ops.load_library(os.environ["PPC_SPLIT_BRIDGE"])
torch.set_num_threads(1)
ops = torch.ops.ppc_split


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Apply(nn.Module):
    def __init__(self, function, inner):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x):
        return self.function(self.inner, x)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


def block(width=16, dropout=0.0):
    return nn.TransformerEncoderLayer(
        width, 2, 4 * width, dropout, "gelu", batch_first=True, norm_first=True
    )


def perceptron():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(inplace=True), nn.Linear(16, 16))


def forward_all(module, inputs, autocast):
    torch.manual_seed(1)
    # One autocast region, so that the microbatches share the cached casts of the weights.
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        return [module(x) for x in inputs]


def compare(module, *, autocast=False, input_gradient=True, wrap=lambda module: module):
    """Runs all first halves and then all second halves. Returns the opaque node's name."""
    reference = copy.deepcopy(module)
    inputs = [torch.randn(2, 5, 16, requires_grad=input_gradient) for _ in range(2)]
    reference_inputs = copy.deepcopy(inputs)
    gradients = []
    for y in forward_all(reference, reference_inputs, autocast):
        gradients.append(torch.randn_like(y))
        y.backward(gradients[-1])

    outputs = forward_all(wrap(module), inputs, autocast)
    for x, y, gradient, expected in zip(inputs, outputs, gradients, reference_inputs, strict=True):
        (actual,), opaque = ops.backward_input([y], [gradient], [x])
        torch.testing.assert_close(actual, expected.grad)
    assert all((p.grad is not None) == bool(opaque) for p in module.parameters())
    for _ in inputs:
        ops.backward_weight()
    for actual, expected in zip(module.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad)
    return opaque


MODULES = {
    "transformer": lambda: block(dropout=0.1),
    "in-place": perceptron,
    "convolution": lambda: nn.Sequential(nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.PReLU()),
    "recurrent": lambda: Apply(lambda gru, x: gru(x)[0], nn.GRU(16, 16)),
    "weight-norm": lambda: parametrizations.weight_norm(nn.Linear(16, 16)),
    "repeated": lambda: Apply(lambda inner, x: inner(inner(x)), block()),
    "checkpoint": lambda: Apply(
        lambda inner, x: checkpoint(inner, x, use_reentrant=False), block(dropout=0.1)
    ),
}


@pytest.mark.parametrize("input_gradient", [True, False], ids=["inner-stage", "first-stage"])
@pytest.mark.parametrize("name", MODULES)
def test_modules_split(name, input_gradient):
    assert compare(MODULES[name](), input_gradient=input_gradient) == ""


@pytest.mark.parametrize("input_gradient", [True, False], ids=["inner-stage", "first-stage"])
def test_autocast_splits(input_gradient):
    assert compare(block(), autocast=True, input_gradient=input_gradient) == ""


def test_custom_function_is_opaque():
    assert compare(Apply(lambda inner, x: Cube.apply(inner(x)), perceptron())) == "CubeBackward"


def test_reentrant_checkpoint_is_opaque():
    module = Apply(lambda inner, x: checkpoint(inner, x, use_reentrant=True), perceptron())
    assert compare(module) == "CheckpointFunctionBackward"


def test_compiled_region_is_opaque():
    opaque = compare(perceptron(), wrap=lambda module: torch.compile(module, backend="aot_eager"))
    assert opaque == "CompiledFunctionBackward"


def test_each_kind_of_hook_fires_once():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    x = torch.randn(3, 4, requires_grad=True)
    hidden = first(x)
    y = second(hidden)
    fired = []
    hidden.retain_grad()
    hidden.register_hook(lambda _: fired.append("tensor"))
    hidden.grad_fn.register_prehook(lambda _: fired.append("before node"))
    y.grad_fn.register_hook(lambda results, _: fired.append([r is not None for r in results]))
    first.weight.register_hook(lambda _: fired.append("weight"))
    first.weight.register_post_accumulate_grad_hook(lambda _: fired.append("accumulated"))

    ops.backward_input([y], [torch.ones(3, 4)], [x])
    assert fired == [[True, True, True], "tensor", "before node"]
    fired.clear()
    ops.backward_weight()
    assert fired == ["weight", "accumulated"]
    torch.testing.assert_close(hidden.grad, torch.ones(3, 4) @ second.weight)
    torch.testing.assert_close(second.weight.grad, torch.ones(4, 3) @ hidden)


def test_a_block_keeps_only_the_operands_of_its_weight_products():
    width, tokens = 64, 512
    module = block(width)
    base, _ = ops.memory()
    x = torch.randn(4, tokens // 4, width, requires_grad=True)
    ops.backward_input([module(x)], [torch.randn_like(x)], [x])
    del x
    held = ops.memory()[0] - base
    ops.backward_weight()
    module.zero_grad()

    # Input and output widths of the four products; then the two normalisations' gradients.
    widths = (1 + 3) + (1 + 1) + (1 + 4) + (4 + 1)
    assert 4 * widths * width * tokens <= held <= 4 * (widths * width * tokens + 8 * width)
    assert ops.memory()[0] == base
