"""Models that users wrote: each trains as in one process, or is refused with the reason."""

import copy
import gc

import ppc
import pytest
import torch
import torch.nn.functional as F
from ranks import run
from split import own_models as own
from split.comparing import accumulated, assert_same_step, join, start
from torch import nn

SPLITTABLE = [
    own.Gpt,
    own.ResidualsOutside,
    own.Dense,
    own.SharedBlock,
    own.Checkpointed,
    own.CheckpointedInPairs,
    own.Reversed,
    own.Checked,
    own.SharesADict,
    own.Hooked,
    own.Penalized,
    own.AddsASum,
    own.TwoHeads,
    own.EndsInFunctions,
]


def follows_one_process(rank, kinds, schedule):
    join()
    for kind in kinds:
        torch.manual_seed(0)
        pipe, reference = start(kind(), own.text(), schedule=schedule)
        for batch in (own.text(), own.text(3, 16), own.text(1, 3)):
            assert_same_step(pipe, reference, pipe.train_step(*batch), reference(*batch)[1])
        loss, outputs = pipe.eval_step(own.text(), return_outputs=True)
        logits, expected = reference.eval()(*own.text())
        torch.testing.assert_close(loss, expected)
        if pipe.has_outputs:
            torch.testing.assert_close(outputs[0], logits)
        state = pipe.full_state_dict()
        if rank == 0:
            torch.testing.assert_close(dict(state), dict(reference.state_dict()))
        recomputes = any(each.recompute for each in pipe.plan._layers)
        assert recomputes == ("Checkpointed" in kind.__name__)


@pytest.mark.parametrize("schedule", ["one_f_one_b", "zb_v"])
def test_they_follow_one_process(schedule):
    run(2, follows_one_process, SPLITTABLE, schedule)


def collects_auxiliary_losses(rank):
    join()
    torch.manual_seed(0)
    pipe, reference = start(own.Moe(), own.text())
    ids, targets = own.text(5, 9)
    parts = list(zip(ids.split(2), targets.split(2), strict=True))
    counts = [int((each != -1).sum()) for _, each in parts]
    expected = accumulated([reference(*each)[1] for each in parts], counts)
    assert_same_step(pipe, reference, pipe.train_step((ids, targets)), expected)
    torch.testing.assert_close(pipe.eval_step(ids, targets), reference.eval()(ids, targets)[1])


def test_an_auxiliary_loss_in_an_attribute():
    run(2, collects_auxiliary_losses)


def trains_a_u_net(rank):
    join()
    torch.manual_seed(0)
    image, target = torch.randn(2, 5, 3, 16, 16)
    pipe, reference = start(own.UNet(), (image, target), loss_fn=F.mse_loss, schedule="zb_v")
    layers = pipe.plan.model.layers
    # Each skip connection, and the image, travels just as far as it is read.
    sent = [sum("0" not in each.shape for each in layer.outputs) for layer in layers[:-1]]
    assert sent == [2, 3, 4, 3, 2]
    for x, y in ((image, target), torch.randn(2, 3, 3, 24, 32)):
        assert_same_step(pipe, reference, pipe.train_step(x, y), F.mse_loss(reference(x), y))
    loader = pipe.loader(torch.utils.data.TensorDataset(image, target), training=False)
    torch.testing.assert_close(pipe.evaluate(loader), F.mse_loss(reference(image), target))


def test_a_u_net():
    run(2, trains_a_u_net)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (own.PassesAFlag, "`block3` gives other results"),
        (own.Counts, "left by layer .* in `steps`"),
        (own.Mixup, "draws from Python's or NumPy's generator"),
        (own.DropsLayers, "decides by chance"),
        (own.ReadsANumber, "reads a number from a tensor"),
        (own.PrunesTokens, "`block0` passes on does not follow from the sizes"),
        (own.WritesToData, "change in place"),
        (own.ClearsAtTheEnd, "changes `COLLECTED` and puts that back"),
        (own.HasAGenerator, "draws from Python's or NumPy's generator"),
        (own.HooksLate, "hooks the gradient"),
        (own.CountsActivations, "a size that depends on the values"),
        (own.SharesStatistics, "one of them changes"),
    ],
)
def test_what_would_train_wrongly_is_refused(kind, reason):
    with pytest.raises(ppc.Error, match=reason):
        ppc.parallelize(kind(), example=own.text())


def test_a_branch_that_the_example_did_not_take_stops_the_step():
    pipe, _ = start(own.BranchesOnData(), own.text())
    ids, targets = own.text()
    with pytest.raises(ppc.Error, match="did not use for the example"):
        pipe.train_step(torch.full_like(ids, own.WORDS - 1), targets)


@pytest.mark.parametrize(
    "kind", [own.PartsFromItsSkip, own.ChangesWhatBlocksShare, own.ChangesAResult]
)
def test_a_branch_that_makes_two_tensors_of_one_stops_the_step(kind):
    pipe, reference = start(kind(), own.text(), recompute=True)
    ids, targets = own.text()
    assert_same_step(pipe, reference, pipe.train_step(ids, targets), reference(ids, targets)[1])
    with pytest.raises(ppc.Error, match="two tensors here where the example had one"):
        pipe.train_step(torch.full_like(ids, own.WORDS - 1), targets)


def test_a_draw_that_begins_later_stops_the_step():
    """Recomputed layers run the forward one by one, as those of different stages do."""
    pipe, _ = start(model := own.NoisyLater(), own.text(), recompute=True)
    model.noise = 1
    with pytest.raises(ppc.Error, match="did not use for the example"):
        pipe.train_step(own.text())


def test_a_step_leaves_no_tensor_to_the_cycle_collector():
    pipe, _ = start(own.Gpt(), own.text())
    pipe.train_step(own.text())
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        pipe.train_step(own.text())
        gc.collect()
        assert not [each for each in gc.garbage if type(each) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_a_failed_check_between_blocks_stops_the_step():
    model = own.Checked()
    pipe, _ = start(model, own.text())
    nn.init.constant_(model.blocks[1].mix.weight, torch.nan)
    with pytest.raises(ppc.Error, match="takes the other branch"):
        pipe.train_step(own.text())


@pytest.mark.parametrize(
    ("blocks", "count"), [(None, 4), ("blocks", 4), (own.Block, 4), (["blocks.1", "blocks.3"], 2)]
)
def test_the_layers_of_a_split(blocks, count):
    model = own.Gpt()
    before = copy.deepcopy(model)
    first, *rest = ppc.split(model, example=own.text(), blocks=blocks)
    names = [each.name for each in (first, *rest)]
    assert names == ["embeddings", *(f"block{each}" for each in range(count)), "head"]
    output = nn.Sequential(*rest)(first(*own.text(2, 4)))
    torch.testing.assert_close(output, before(*own.text(2, 4)))
    assert {name for each in (first, *rest) for name in each.state_dict()} == set(
        model.state_dict()
    )
    for ours, theirs in zip(model.modules(), before.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()


def test_a_copy_of_the_layers_is_independent():
    model = own.Gpt()
    expected = model(*own.text())
    first, *rest = copy.deepcopy(ppc.split(model, example=own.text()))
    for each in model.parameters():
        nn.init.zeros_(each)
    torch.testing.assert_close(nn.Sequential(*rest)(first(*own.text())), expected)


@pytest.mark.parametrize(
    ("make", "example", "options", "message"),
    [
        (lambda: nn.Linear(2, 2), (torch.ones(2, 2),) * 2, {"loss_fn": F.mse_loss}, "no repeated"),
        (own.UNet, torch.ones(2, 3, 8, 8), {}, "returns no loss"),
        (own.UNet, torch.ones(3, 3, 8, 8), {"loss_fn": F.mse_loss}, "not a pair"),
        (own.Gpt, {"ids": own.text()[0]}, {}, "missing a required argument: 'targets'"),
        (own.Gpt, own.text(2, 17), {}, "fails on the example"),
        (own.Gpt, own.text(), {"blocks": "block"}, "did you mean `blocks`"),
        (own.Gpt, own.text(), {"shedule": "zb_v"}, "did you mean `schedule`"),
        (lambda: torch.compile(own.Gpt()), own.text(), {}, "compile its blocks"),
    ],
)
def test_bad_arguments(make, example, options, message):
    with pytest.raises(ppc.Error, match=message):
        ppc.parallelize(make(), example=example, **options)


class Packed(own.Gpt):
    def forward(self, ids, targets, offsets):
        scale = torch.ones(ids.numel())
        for offset in offsets.tolist():
            scale[offset:] += 1
        x = self.body(self.tokens(ids), ids) * scale.view(*ids.shape, 1)
        return F.cross_entropy(F.linear(x, self.tokens.weight).mT, targets, ignore_index=-1)


def packed(rows, length, offsets):
    ids, targets = own.text(rows, length)
    return {"ids": ids, "targets": targets, "offsets": torch.tensor(offsets, dtype=torch.int64)}


def test_offsets_are_never_cut_even_if_there_are_as_many_as_rows():
    pipe, reference = start(Packed(), packed(4, 7, [0, 3, 9, 20]))
    parts = [packed(2, 5, [0, 4, 6]), packed(1, 9, []), packed(2, 6, [1, 2])]
    counts = [int((each["targets"] != -1).sum()) for each in parts]
    expected = accumulated([reference(**each) for each in parts], counts)
    assert_same_step(pipe, reference, pipe.train_step(parts), expected)
    with pytest.raises(ppc.Error, match="list"):
        pipe.train_step(packed(4, 7, [0, 3, 9, 20]))


class DividesByAnOffset(Packed):
    def forward(self, ids, targets, offsets):
        return super().forward(ids, targets, offsets) / offsets.tolist()[-1]


def test_a_number_from_the_batch_is_not_taken_for_a_constant():
    with pytest.raises(ppc.Error, match="divides by"):
        pipe, _ = start(DividesByAnOffset(), packed(2, 7, [0, 3, 9]))
        pipe.train_step([packed(2, 7, [0, 3, 9]), packed(2, 7, [0, 3, 5])])


def test_a_first_axis_that_is_time_is_not_cut():
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0)
    model, (x, y) = (
        nn.TransformerEncoder(layer, 2, enable_nested_tensor=False),
        torch.randn(2, 6, 5, 4),
    )
    pipe, _ = start(model, (x, y), loss_fn=F.mse_loss)
    with pytest.raises(ppc.Error, match="attends along the first axis"):
        pipe.train_step(x, y)


def test_a_loss_module_with_class_weights_and_the_forms_of_a_batch():
    loss_fn, x, y = (
        nn.CrossEntropyLoss(torch.rand(3)),
        torch.randn(4, 3, 8, 8),
        torch.randint(3, (4, 8, 8)),
    )
    pipe, reference = start(own.UNet(), [x, y], loss_fn=loss_fn)
    for given in ([x, y], (x, y), list(zip(x.split(2), y.split(2), strict=True))):
        assert_same_step(pipe, reference, pipe.train_step(given), loss_fn(reference(x), y))


def test_a_field_that_the_model_ignores_is_cut():
    class Ignores(own.Gpt):
        def forward(self, ids, targets, **others):
            return super().forward(ids, targets)

    batch = dict(zip(("ids", "targets"), own.text(), strict=True), index=torch.arange(5))
    pipe, reference = start(Ignores(), batch)
    assert_same_step(pipe, reference, pipe.train_step(batch), reference(**batch)[1])


def test_a_loss_with_no_target():
    def loss_fn(output, _):
        return output.square().mean()

    x = torch.randn(3, 3, 8, 8)
    pipe, reference = start(own.UNet(), (x, None), loss_fn=loss_fn)
    for given in (x, list(x.split(2))):
        assert_same_step(pipe, reference, pipe.train_step(given), loss_fn(reference(x), None))


def test_a_layer_that_needs_two_rows_is_found_before_the_short_batch():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(3)))
    example = torch.randn(2, 4, 4).unbind()
    with pytest.raises(ppc.Error, match="Expected more than 1 value"):
        ppc.parallelize(model, example=example, loss_fn=F.mse_loss, micro=2)
    pipe = ppc.parallelize(model, example=example, loss_fn=F.mse_loss, micro=2, last_batch="drop")
    assert any("sizes" in each for each in pipe.plan.assumed)


def test_a_memory_limit_or_stated_sizes_give_a_proof_for_all_sizes():
    length = {"x": {1: ppc.Dim("s", 1, 16)}}
    for options in ({"memory_bytes": 1 << 30}, {"dynamic": length}):
        pipe, reference = start(own.Gpt(), own.text(), **options)
        assert not any(each.sampled for each in pipe.plan.model.layers)
        assert any("peak" in each for each in pipe.plan.proved) == ("memory_bytes" in options)
        batch = own.text(3, 4)
        assert_same_step(pipe, reference, pipe.train_step(batch), reference(*batch)[1])
    with pytest.raises(ppc.Error, match="out-of-memory"):
        start(own.Gpt(), own.text(), memory_bytes=1000)


def replicas_with_other_examples(rank):
    join()
    torch.manual_seed(0)
    batches = [own.text(5, 7), own.text(2, 11)]
    pipe, reference = start(own.Gpt(), batches[rank], pipeline=1)
    counts = [int((each != -1).sum()) for _, each in batches]
    expected = accumulated([reference(*each)[1] for each in batches], counts)
    assert_same_step(pipe, reference, pipe.train_step(batches[rank]), expected)


def test_replicas_may_give_their_own_batches_as_the_example():
    run(2, replicas_with_other_examples)
