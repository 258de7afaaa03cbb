"""Unmodified Hugging Face models: split, trained on every schedule, and checkpointed."""

import copy
import functools
import io
import warnings

import ppc
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from ranks import assert_same_gradients, run
from train.test_pipeline import SCHEDULES, token_loss

transformers = pytest.importorskip("transformers")

S = ppc.Dim("s", 1, 16)
DYNAMIC = {"x": {1: S}, "y": {1: S}}
JOB = {"pipeline": 2, "micro": 2, "accumulation": 4}


def make(family, seed=0, head=True, **options):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0, **options}
    if family == "gpt2":
        dropout = {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}
        config = transformers.GPT2Config(
            n_layer=3, n_embd=16, n_head=2, n_positions=16, **dropout, **sizes
        )
    else:
        config = transformers.LlamaConfig(
            num_hidden_layers=3,
            hidden_size=16,
            intermediate_size=24,
            num_attention_heads=4,
            num_key_value_heads=2,
            **sizes,
        )
    kind = transformers.AutoModelForCausalLM if head else transformers.AutoModel
    return kind.from_config(config)


def batch(rows=7, length=9):
    """Padded on the left too, where only the mask keeps the padding out of the result."""
    generator = torch.Generator().manual_seed(length)
    ids, labels = torch.randint(50, (2, rows, length), generator=generator)
    mask = torch.ones_like(ids)
    mask[0, :3] = mask[1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask}, labels.masked_fill(mask == 0, -100)


def backward(reference, x, y):
    loss = token_loss(reference(**x, use_cache=False).logits, y)
    loss.backward()
    return loss.detach()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_layers_compute_what_the_model_does(family, attention):
    x, _ = batch()
    packed = torch.tensor([0, 1, 2, 3, 0, 1, 2, 3, 4]).expand(7, 9)
    for head in (True, False):
        model = make(family, head=head, attn_implementation=attention)
        first, *rest = ppc.split(model)
        for inputs in (
            x,
            {"input_ids": x["input_ids"]},
            {"input_ids": x["input_ids"], "position_ids": packed},
        ):
            output = torch.nn.Sequential(*rest)(first(**inputs))
            torch.testing.assert_close(output, model(**inputs, use_cache=False)[0])
        assert {name for layer in (first, *rest) for name in layer.state_dict()} == set(
            model.state_dict()
        )


def every_schedule(rank, family):
    reference, (x, y) = make(family), batch()
    loss = backward(reference, x, y)
    model = ppc.capture(ppc.split(make(family)), token_loss, (x, y), dynamic=DYNAMIC)
    assert len(model.ties) == (family == "gpt2")
    for schedule in SCHEDULES:
        plan = ppc.compile(model, **JOB, schedule=schedule)
        with ppc.Pipeline(plan, ppc.split(make(family)), token_loss, mean_over="tokens") as pipe:
            torch.testing.assert_close(pipe.train_step(transformers.BatchEncoding(x), y), loss)
            assert_same_gradients(pipe, reference)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_every_schedule(family):
    run(2, every_schedule, family)


def test_a_70b_model_is_captured_without_memory():
    config = transformers.LlamaConfig(
        num_hidden_layers=80,
        hidden_size=8192,
        intermediate_size=28672,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=128256,
    )
    with torch.device("meta"):
        whole = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.zeros(1, 8192, dtype=torch.long)
    model = ppc.capture(ppc.split(whole), token_loss, (ids, ids))
    assert str(model.layers[40].outputs[0]) == "bf16[b, 8192, 8192]"
    assert (
        sum(layer.trainable_bytes for layer in model.layers) == 2 * whole.num_parameters() > 140e9
    )
    job = {
        "world_size": 64,
        "micro": 1,
        "accumulation": 64,
        "memory_bytes": 80e9,
        "recompute": True,
    }
    assert ppc.compile(model, pipeline=16, **job).data == 4
    with pytest.raises(ppc.Error, match="out-of-memory"):
        ppc.compile(model, pipeline=4, **job)


def test_a_forward_and_hooks_of_the_users_own_run():
    class Changed(transformers.GPT2LMHeadModel):
        def forward(self, input_ids):
            return -super().forward(input_ids).logits

    model, ids = Changed(make("gpt2").config), batch()[0]["input_ids"]
    model.transformer.register_forward_pre_hook(lambda _, given: (given[0].flip(1),))
    torch.testing.assert_close(torch.nn.Sequential(*ppc.split(model))(ids), model(ids))


def test_a_batch_may_have_its_labels():
    x, y = batch()
    model = ppc.capture(ppc.split(make("llama")), token_loss, (x | {"labels": y}, y))
    assert model.layers[0].reads == ("x.input_ids", "x.attention_mask", "x.labels")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_on_meta_gets_its_own_initial_values(family):
    with torch.device("meta"):
        whole = make(family)
    layers, (x, y) = ppc.split(whole), batch()
    plan = ppc.compile(ppc.capture(layers, token_loss, (x, y)), world_size=1, micro=7)
    pipe, reference = ppc.Pipeline(plan, layers, token_loss, mean_over="tokens"), make(family)
    for ours, theirs in zip(whole.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.norm(), theirs.norm(), rtol=0.4, atol=0)
    reference.load_state_dict(pipe.state_dict())
    torch.testing.assert_close(pipe.train_step(x, y), backward(reference, x, y))


def test_another_model_needs_an_example():
    with pytest.raises(ppc.Error, match="pass example="):
        ppc.split(torch.nn.Linear(1, 1))


def adamw(model):
    groups = [
        [each for each in model.parameters() if (each.dim() > 1) == wanted]
        for wanted in (True, False)
    ]
    return torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], lr=0.01
    )


def train(step, optimizer, steps):
    losses = []
    for _ in range(steps):
        losses.append(float(step(*batch())))
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.5
    return losses


def train_and_resume(rank, folder):
    model = ppc.capture(ppc.split(make("gpt2")), token_loss, batch())
    losses = []
    for index, schedule in enumerate(["zb_v", "one_f_one_b", "interleaved"]):
        plan = ppc.compile(model, **JOB, schedule=schedule)
        pipe = ppc.Pipeline(
            plan, ppc.split(make("gpt2", seed=index)), token_loss, mean_over="tokens"
        )
        optimizer = adamw(pipe)
        if index > 0:
            assert ppc.load_checkpoint(folder / str(index - 1), pipe, optimizer) == {
                "at": index - 1
            }
        losses += train(pipe.train_step, optimizer, 2)
        ppc.save_checkpoint(folder / str(index), pipe, optimizer, {"at": index})
    dcp.save(pipe.state_dict(), checkpoint_id=folder / "plain")
    return losses


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_resumes_under_another_partition_or_in_one_process(tmp_path):
    reference = make("gpt2")
    optimizer = adamw(reference)
    expected = train(lambda x, y: backward(reference, x, y), optimizer, 6)
    after_six = copy.deepcopy(reference)
    expected += train(lambda x, y: backward(reference, x, y), optimizer, 2)
    losses = run(2, train_and_resume, tmp_path)[0]

    whole = make("gpt2", seed=9)
    optimizer = adamw(whole)
    ppc.load_checkpoint(tmp_path / "2", whole, optimizer)
    losses += train(lambda x, y: backward(whole, x, y), optimizer, 2)
    assert losses == pytest.approx(expected, abs=1e-5)

    dcp.load(whole.state_dict(), checkpoint_id=tmp_path / "plain")
    x = batch()[0]
    assert F.mse_loss(whole(**x).logits, after_six(**x).logits) < 1e-8
    with pytest.raises(ppc.Error, match="already holds"):
        ppc.save_checkpoint(tmp_path / "2", whole)
    with pytest.raises(ppc.Error, match="Missing key"):
        ppc.load_checkpoint(tmp_path / "2", make("llama"))


def saves_the_trained_model(rank, folder):
    for family, device in (("gpt2", "cpu"), ("llama", "meta")):
        with torch.device(device):
            whole = make(family)
        layers, reference, (x, y) = ppc.split(whole), make(family), batch()
        plan = ppc.compile(ppc.capture(layers, token_loss, (x, y)), **JOB)
        with ppc.Pipeline(plan, layers, token_loss, mean_over="tokens") as pipe:
            pipe.load_state_dict(reference.state_dict())
            train(pipe.train_step, torch.optim.SGD(pipe.parameters(), lr=0.5), 2)
        optimizer = torch.optim.SGD(reference.parameters(), lr=0.5)
        train(functools.partial(backward, reference), optimizer, 2)

        uses = [
            functools.partial(whole.save_pretrained, folder / "stale"),
            functools.partial(torch.save, whole, io.BytesIO()),
        ]
        if rank == 0:
            uses += [
                functools.partial(whole, **x),
                functools.partial(whole.generate, **x, max_new_tokens=1),
                functools.partial(uses[0], state_dict=pipe.state_dict()),
            ]
        for use in uses:
            with pytest.raises(ppc.Error, match="full_state_dict"):
                use()
        assert not (folder / "stale").exists()

        full = pipe.full_state_dict()
        whole.save_pretrained(folder / family, state_dict=full)
        if rank == 0:
            assert family != "gpt2" or full["lm_head.weight"] is full["transformer.wte.weight"]
            with warnings.catch_warnings(action="error"):
                whole.load_state_dict(full)
            saved = transformers.AutoModelForCausalLM.from_pretrained(folder / family)
            for model in (saved, whole, copy.deepcopy(whole)):
                torch.testing.assert_close(model(**x).logits, reference(**x).logits)
                is_tied = model.lm_head.weight is model.get_input_embeddings().weight
                assert is_tied == (family == "gpt2")


def test_save_pretrained_writes_the_trained_model_or_nothing(tmp_path):
    run(2, saves_the_trained_model, tmp_path)
