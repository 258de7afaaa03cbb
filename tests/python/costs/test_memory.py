"""The proved peak against the measured one, also for layers that are hard to count."""

import functools
import gc
import random

import ppc
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from capturing import JOB, Apply, capture, error_of, linear
from measuring import captured, cnn, gpt, mlp, peaks, record, rise
from ppc._costs.costs import _flops
from ppc._costs.kernels import Kernel
from ppc._costs.lifetimes import _plain
from ranks import run
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import flop_counter
from torch.utils._pytree import tree_leaves

SCHEDULES = [{}, {"schedule": "zb_v"}, {"recompute": True}]
ALONE = {"pipeline": 1, "world_size": 1}
BF16 = torch.bfloat16


def in_bfloat16(rows):
    layers, loss_fn, x, y = mlp(rows)
    return [each.to(BF16) for each in layers], loss_fn, x.to(BF16), y.to(BF16)


def measure(rank, cases):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    found = {}
    for name, (make, options, schedules) in cases.items():
        model = captured(make(), **options)
        for settings in schedules:
            proved, measured, _ = peaks(model, make(), evaluates=True, **settings)
            found[f"{name} {settings} on rank {rank}"] = measured / proved
    return found


def assert_tight(cases):
    ratios = {name: ratio for each in run(2, measure, cases) for name, ratio in each.items()}
    assert len(ratios) == 2 * sum(len(schedules) for _, _, schedules in cases.values())
    assert {name: ratio for name, ratio in ratios.items() if not 0.85 <= ratio <= 1} == {}


def test_the_measured_peak_is_just_below_the_proved_one():
    assert_tight(
        {
            "GPT": (functools.partial(gpt, 8), {}, SCHEDULES),
            "CNN": (functools.partial(cnn, 16), {}, SCHEDULES),
            "wide MLP": (functools.partial(mlp, 16), {}, SCHEDULES),
            "tall MLP": (functools.partial(mlp, 4096, 64), {}, SCHEDULES),
        }
    )


def test_so_it_is_with_ties_autocast_replicas_and_profiling():
    replicas = [{"pipeline": 1}]
    tied = functools.partial(gpt, 4, length=32, tied=True)
    assert_tight(
        {
            "tied": (tied, {}, SCHEDULES[:2] + replicas),
            "autocast": (functools.partial(mlp, 64), {"autocast": BF16}, SCHEDULES + replicas),
            "bfloat16": (functools.partial(in_bfloat16, 16), {}, SCHEDULES[:2] + replicas),
            "profiled": (functools.partial(mlp, 1024, 256), {"profile": True}, SCHEDULES[:1]),
        }
    )


def count_late_buckets(rank):
    dist.init_process_group("gloo")
    layers, loss_fn, x, y = job = mlp(2, width=128)
    plan = ppc.compile(captured(job), micro=2)
    with ppc.Pipeline(plan, layers, loss_fn) as pipe:
        late = 0
        for _ in range(300):
            pipe.train_step(x, y)
            bucket = StorageWeakRef(layers[0][0].weight.grad.untyped_storage())
            pipe.zero_grad()
            late += not bucket.expired()
    return late


def test_no_thread_of_gloo_keeps_a_bucket_beyond_the_step():
    assert run(2, count_late_buckets) == [0, 0]


class Select(nn.Linear):
    def forward(self, x):
        chosen = (x[:, 0] > -100).nonzero()[:, 0]
        return x.index_add(0, chosen, super().forward(x[chosen]).tanh())


class Branch(nn.Linear):
    """The side with fewer operations holds more."""

    def forward(self, x):
        if x.isfinite().all():
            return super().forward(x.repeat(20, 1)).tanh()[: x.shape[0]]
        return super().forward(x).neg().neg().neg().neg()


class TwoBranches(nn.Linear):
    """It holds most where one answer is true and the other false."""

    def forward(self, x):
        wide = x.repeat(20, 1) if x.isfinite().all() else x
        hidden = super().forward(wide).tanh()
        if not x.isnan().any():
            hidden = hidden.exp().sin().cos()
        return hidden[: x.shape[0]].clone()


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return 3 * (context.saved_tensors[0].repeat(1, 8) ** 2)[:, :64] * gradient


class Grouped(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 64, 256))

    def forward(self, x):
        offsets = torch.histc(x[:, 0].detach(), 8).cumsum(0, dtype=torch.int32)
        hidden = torch._grouped_mm(x, self.weight, offsets).tanh()
        return torch._grouped_mm(hidden, self.weight.mT, offsets)


HARD = {
    "grouped": Grouped,
    "selection": lambda: Select(64, 64),
    "branch": lambda: Branch(64, 64),
    "two branches": lambda: TwoBranches(64, 64),
    "checkpoint": lambda: Checkpointed(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)),
    "function": lambda: Apply(Cube.apply),
    "transposed": lambda: Apply(lambda x: x.t().contiguous().t()),
    "dropout": lambda: nn.Sequential(*(nn.Dropout(0.1) for _ in range(4))),
    "in place": lambda: nn.ReLU(inplace=True),
}


@pytest.mark.filterwarnings("ignore:the backward of stage 0 cannot be split")
@pytest.mark.parametrize("name", HARD)
def test_the_proof_covers_layers_that_are_hard_to_count(name):
    def make():
        layers = [nn.Linear(64, 64), HARD[name](), nn.Linear(64, 64)]
        return layers, F.mse_loss, *torch.randn(2, 1024, 64)

    torch.manual_seed(0)
    model = captured(make())
    for settings in ({}, {"schedule": "zb_h2"}, {"recompute": [2]}):
        proved, measured, _ = peaks(model, make(), **ALONE, **settings)
        assert proved / 2 < measured <= proved, settings


def test_evaluation_counts_when_it_needs_most():
    layers, loss_fn, x, y = gpt(4, vocabulary=100, length=512, blocks=1)
    model = captured((layers, loss_fn, x, y))
    proved, measured, _ = peaks(model, (layers, loss_fn, x, y), True, eval_micro=4, **ALONE)
    assert 0.85 * proved <= measured <= proved
    assert proved > ppc.compile(model, micro=1, accumulation=4, **ALONE).simulate().peak_bytes[0]


def test_evaluation_may_grow_faster_than_its_rows():
    def contrastive(output, y):
        return F.cross_entropy(output @ y.T, torch.arange(output.shape[0]))

    layers, x, y = [linear(), linear()], *torch.randn(2, 1024, 16)
    model = captured((layers, contrastive, x, y))
    plan = ppc.compile(model, micro=64, eval_micro=1024, **ALONE)
    with record() as recording, ppc.Pipeline(plan, layers, contrastive) as pipe:
        pipe.eval_step(x, y)
    assert 0.85 <= (rise(recording) + x.nbytes + y.nbytes) / plan.simulate().peak_bytes[0] <= 1


def masked(output, y):
    return ((output - y[0]) ** 2 * y[1].float()).sum() / y[1].float().sum()


def test_what_a_masked_loss_counts_needs_no_garbage_collector():
    y = torch.randn(512, 1024)
    job = [linear(), nn.Linear(16, 1024)], masked, torch.randn(512, 16), (y, y > 0)
    model = captured(job)
    gc.disable()
    try:
        proved, measured, _ = peaks(model, job, True, accumulation=16, **ALONE)
    finally:
        gc.enable()
    assert 0.85 * proved <= measured <= proved


def test_a_teacher_in_a_closure_counts():
    teacher = nn.Sequential(nn.Linear(16, 4096), nn.Linear(4096, 16)).requires_grad_(False)
    job = [linear()], lambda output, y: F.mse_loss(output, teacher(y)), *torch.randn(2, 8, 16)
    proved, measured, _ = peaks(captured(job), job, **ALONE)
    assert 0.85 * proved <= measured + sum(each.nbytes for each in teacher.parameters()) <= proved


class Twice(nn.Linear):
    """Each product would copy a strided input."""

    def forward(self, x):
        return super().forward(x) * super().forward(x)


def test_strided_data_is_counted_or_refused():
    layers, y = [Twice(256, 8)], torch.randn(8, 128, 8)
    x = torch.randn(8, 256, 128).transpose(1, 2)
    model = captured((layers, F.mse_loss, x.contiguous(), y))
    with ppc.Pipeline(ppc.compile(model, micro=8, **ALONE), layers, F.mse_loss) as pipe:
        pipe.train_step(x, y)
    layers[0].zero_grad()
    error = error_of(peaks, model, (layers, F.mse_loss, x, y), **ALONE)
    assert "`x` is not contiguous" in str(error)
    model.strided = ("x",)
    proved, measured, _ = peaks(model, (layers, F.mse_loss, x, y), **ALONE)
    assert 0.85 * proved <= measured <= proved


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_cnn_in_16_bits_is_covered_on_any_processor(dtype, monkeypatch):
    model = captured(cnn(8), autocast=dtype)
    proved, measured, _ = peaks(model, cnn(8), **ALONE)
    assert measured <= proved
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # as where it has no such kernels
    proved, measured, _ = peaks(model, cnn(8), **ALONE)
    assert 0.85 * proved <= measured <= proved


CONVOLUTIONS = {
    "dilated": (nn.Conv2d(16, 16, 3, dilation=2), (4, 16, 36, 36)),
    "wide": (nn.Conv2d(16, 8, 9, padding=4), (2, 16, 24, 24)),
    "one channel": (nn.Conv2d(1, 16, 4, 2), (2, 1, 32, 32)),
    "narrow groups": (nn.Conv2d(64, 6, 5, groups=2), (2, 64, 28, 28)),
    "one volume": (nn.Conv3d(20, 1, 3, padding=1), (1, 20, 11, 11, 11)),
    "transposed": (nn.ConvTranspose1d(16, 16, 5, 2), (2, 16, 900)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_off_the_fast_path_are_covered(name):
    module, shape = CONVOLUTIONS[name]
    x, w, bias = torch.ones(shape), module.weight.detach(), module.bias.detach()
    steps = module.stride, module.padding, module.dilation, module.transposed
    steps += module.output_padding, module.groups

    def check(kernel, operation, *arguments):
        with record() as recording:
            results = [each for each in tree_leaves(operation(*arguments)) if each is not None]
        scratch = Kernel(kernel, True, _plain(arguments), _plain(results)).scratch_bytes()
        assert rise(recording) <= scratch + sum(each.nbytes for each in results), kernel
        return results[0]

    y = check("convolution", torch.convolution, x, w, bias, *steps)
    for half, mask in ("input", [True, False, False]), ("weight", [False, True, True]):
        arguments = y, x, w, bias.shape, *steps, mask
        check(f"convolution_backward_{half}", torch.ops.aten.convolution_backward, *arguments)


class NeedsData(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return torch.from_numpy(gradient.numpy())


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x[None])[0][0]


def dropped_at_random(x):
    return x if random.random() < 0.9 else x.repeat(1, 8).tanh()[:, :16]


@pytest.mark.parametrize("layer", [NeedsData.apply, Recurrent(16, 16), dropped_at_random])
def test_a_layer_that_cannot_be_counted_leaves_the_peak_assumed(layer):
    plan = ppc.compile(capture(linear(), layer), **JOB, memory_bytes=10**9)
    assert not any("fits" in line for line in plan.proved)
    assert any("1 layer declares no transient bytes" in line for line in plan.assumed)


def test_attention_with_grouped_queries_is_counted_by_its_queries(monkeypatch):
    def refuse(*arguments, **keywords):
        raise AssertionError("as the formula of PyTorch 2.11 does")

    query, key = torch.empty(2, 8, 10, 16), torch.empty(2, 2, 12, 16)
    for kind in ("flash_attention", "efficient_attention", "cudnn_attention"):
        operation = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}")
        monkeypatch.setitem(flop_counter.flop_registry, operation, refuse)
        assert _flops(operation, (query, key, key), {}, query) == 4 * 2 * 8 * 10 * 12 * 16
