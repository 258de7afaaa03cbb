"""A tensor that left the meta device with no values never trains."""

import ppc
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from ranks import outcomes
from saving import batch, pipeline, refused
from torch import nn

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


class Shifts(nn.Linear):
    def __init__(self, dtype=torch.float32, persistent=True, fill=None):
        super().__init__(4, 4)
        self.register_buffer("shift", torch.ones(4, dtype=dtype), persistent)
        self.fill = fill

    def reset_parameters(self):
        super().reset_parameters()
        if getattr(self, "fill", None):
            self.fill(self)

    def forward(self, x):
        return super().forward(x + self.shift.float().nan_to_num())


def on_meta(*arguments, **keywords):
    with torch.device("meta"):
        return nn.Sequential(Shifts(*arguments, **keywords))


@pytest.mark.parametrize("dtype", DTYPES)
def test_what_reset_parameters_misses_is_refused(dtype, tmp_path):
    pipe = pipeline(on_meta(dtype), (1,))
    with pytest.raises(RuntimeError, match="typo"):
        pipe.load_state_dict({"0.shift": torch.zeros(4, dtype=dtype), "typo": torch.ones(1)})
    for use in (
        pipe.full_state_dict,
        lambda: ppc.save_checkpoint(tmp_path, pipe),
        lambda: pipe.eval_step(*batch()),
    ):
        with refused("(?s): `shift` of a Shifts in layer `0` was on the meta.*load it first"):
            use()
    partly = on_meta(dtype, fill=lambda module: module.shift[:2].fill_(1))
    with refused("part of `shift`"):
        pipeline(partly, (1,)).train_step(*batch())
    assert partly[0].weight.grad is None


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.bool, True), (torch.bool, False), (torch.int8, -101), (torch.float32, torch.nan)],
)
def test_any_value_counts_as_set(dtype, value):
    def replace(module):
        module.shift = torch.full((4,), value, dtype=dtype)

    loaded = pipeline(on_meta(dtype), (1,))
    loaded.load_state_dict({"0.shift": torch.full((4,), value, dtype=dtype)}, strict=False)
    fills = (lambda module: module.shift.fill_(value), replace)
    for pipe in (loaded, *(pipeline(on_meta(dtype, fill=each), (1,)) for each in fills)):
        (x, y), layer = batch(), pipe.get_submodule("0")
        output = F.linear(x + torch.tensor(float(value)).nan_to_num(), layer.weight, layer.bias)
        torch.testing.assert_close(pipe.train_step(x, y), F.mse_loss(output, y).detach())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_every_way_of_loading_sets_it(dtype, tmp_path):
    whole, (x, y) = nn.Sequential(Shifts(dtype)), batch()
    ppc.save_checkpoint(tmp_path / "ppc", whole)
    dcp.save(whole.state_dict(), checkpoint_id=tmp_path / "dcp")
    for load in (
        lambda pipe: pipe.load_state_dict(whole.state_dict()),
        lambda pipe: ppc.load_checkpoint(tmp_path / "ppc", pipe),
        lambda pipe: dcp.load(pipe.state_dict(), checkpoint_id=tmp_path / "dcp"),
    ):
        pipe = pipeline(on_meta(dtype), (1,), init=lambda module: None)
        load(pipe)
        torch.testing.assert_close(pipe.train_step(x, y), F.mse_loss(whole(x), y).detach())


def test_values_beside_a_meta_tensor_are_kept():
    layer = Shifts(fill=lambda module: module.shift.fill_(2))
    layer.shift, weight = torch.empty(4, device="meta"), layer.weight.detach().clone()
    pipeline([layer], (1,))
    assert layer.weight.equal(weight) and layer.shift.tolist() == [2] * 4


def loads_all_but_an_unsaved_buffer(rank):
    def make():
        return nn.Sequential(nn.Linear(4, 4), Shifts(persistent=False))

    with torch.device("meta"):
        layers = make()
    pipe = pipeline(layers, (1, 1), init=lambda module: None)
    pipe.load_state_dict(make().state_dict())
    pipe.train_step(*batch())


def test_a_buffer_that_no_state_dict_holds_stops_all_ranks():
    first, second = outcomes(2, loads_all_but_an_unsaved_buffer)
    assert first.culprit == 1 and "`shift` of a Shifts" in first.text
    assert "no state dict holds" in second.text and "init=model._init_weights" in second.text
