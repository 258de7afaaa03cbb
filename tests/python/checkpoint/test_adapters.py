"""PEFT's adapters around a base model that each rank loads only its part of."""

import pytest
import torch
from checkpoint.tiny_models import (
    assert_holds,
    assert_same,
    batch,
    kind_of,
    make,
    spread,
    step,
    tensors_in,
)
from ranks import run
from saving import refused

peft = pytest.importorskip("peft")


def adapted(base, **settings):
    settings = {"r": 2, "target_modules": ["q_proj", "down_proj"], **settings}
    return peft.get_peft_model(base, peft.LoraConfig(**settings))


def trains_and_saves(rank, folder, settings):
    out, kind = folder / "out", kind_of("llama")
    model = adapted(make("llama", "meta"), **settings)
    pipe = spread(model, "llama", pretrained=folder / "base")
    for name, each in pipe.named_parameters():
        if "lora_A" in name:
            assert 0.5 < each.abs().max() * each.shape[1] ** 0.5 <= 1
        assert "lora_B" not in name or not each.any()
    untouched = make("llama")(**batch("llama")).loss.detach()
    torch.testing.assert_close(step(pipe, "llama").cpu(), untouched)
    assert step(pipe, "llama") < untouched

    for part in (None, pipe.state_dict()):
        with refused("pipe.save_pretrained"):
            model.save_pretrained(folder / "never", state_dict=part)
    if state := pipe.full_state_dict():
        model.save_pretrained(folder / "gathered", state_dict=state)
    pipe.save_pretrained(out)
    assert [each.name for each in out.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert_same(tensors_in(out), tensors_in(folder / "gathered"))
    assert "My notes" in (out / "README.md").read_text()
    saved = peft.PeftModel.from_pretrained(kind.from_pretrained(folder / "base"), out)
    assert_holds(pipe, saved)

    if "use_dora" in settings:  # The adapter names its base model.
        again = adapted(make("llama", "meta"), **settings)
        assert_holds(spread(again, "llama", pretrained=out), saved)
        return
    again = adapted(kind.from_pretrained(folder / "base", device_map="meta"), **settings)
    later = spread(again, "llama")
    torch.testing.assert_close(later.eval_step(batch("llama")).cpu(), untouched)
    later.load_pretrained(out)
    for name, (_, text) in MISFITS.items():
        with refused(text):
            later.load_pretrained(folder / name)
    again.peft_config["default"].init_lora_weights = "pissa"
    with refused("changes the base model's weights"):
        later.load_pretrained(folder / "base")
    assert_holds(later, saved)


MISFITS = {
    "scaled": ({"lora_alpha": 16}, "has lora_alpha=16, but the model's has 8"),
    "fewer": ({"target_modules": ["q_proj"]}, "lacks `.*down_proj.lora_A"),
    "more": ({"target_modules": "all-linear"}, "the model has no `.*gate_proj.lora_A"),
    "wider": ({"r": 4}, "has the shape"),
}


@pytest.mark.parametrize(
    "settings",
    [{"task_type": "CAUSAL_LM"}, {"use_dora": True, "modules_to_save": ["lm_head", "norm"]}],
    ids=["lora", "dora_and_copies"],
)
def test_lora_starts_from_the_base_model_and_saves_what_peft_loads(tmp_path, settings):
    make("llama").save_pretrained(tmp_path / "base")
    for name, (misfit, _) in MISFITS.items():
        adapted(make("llama"), **misfit).save_pretrained(
            tmp_path / name, save_embedding_layers=False
        )
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("My notes\n")
    run(2, trains_and_saves, tmp_path, settings)


def test_lora_keeps_the_values_that_it_has(tmp_path):
    make("llama").save_pretrained(tmp_path)
    reference = adapted(make("llama"), init_lora_weights=False)
    model = adapted(make("llama", "meta"))
    values = {name: x.clone() for name, x in reference.state_dict().items() if "lora_" in name}
    model.load_state_dict(values, strict=False, assign=True)
    assert_holds(spread(model, "llama", 1, pretrained=tmp_path), reference)


def test_a_new_model_on_meta_gets_the_first_values_of_peft():
    model = adapted(make("classifier", "meta"), task_type="SEQ_CLS")
    state = spread(model, "classifier", 1).full_state_dict()
    factors = {name: bool(each.any()) for name, each in state.items() if "lora_" in name}
    assert len(factors) == 8 and factors == {name: "lora_A" in name for name in factors}
    head = "base_model.model.score.{}.weight".format
    assert torch.equal(state[head("original_module")], state[head("modules_to_save.default")])
