"""Small random models of transformers, and pipelines of them."""

import os

import ppc
import pytest
import torch

transformers = pytest.importorskip("transformers")
files = pytest.importorskip("safetensors.torch")

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = {**SIZES, "vocab_size": 50, "num_key_value_heads": 2}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
LABELS = {"problem_type": "single_label_classification"}  # or the first step would set it
FAMILIES = {
    "llama": ("LlamaForCausalLM", {**TEXT, "tie_word_embeddings": True}),
    "bare": ("LlamaModel", TEXT),
    "classifier": ("LlamaForSequenceClassification", {**TEXT, "pad_token_id": 0}),
    "mixtral": ("MixtralForCausalLM", {**TEXT, "num_local_experts": 12}),
    "t5": ("T5ForConditionalGeneration", {**T5, "vocab_size": 50, "decoder_start_token_id": 0}),
    "vit": ("ViTForImageClassification", {**SIZES, "image_size": 8, "patch_size": 4, **LABELS}),
}


def kind_of(family):
    return getattr(transformers, FAMILIES[family][0])


def make(family, device="cpu", seed=0, dtype=torch.float32, **changes):
    kind = kind_of(family)
    torch.manual_seed(seed)
    with torch.device(device):
        model = kind._from_config(kind.config_class(**FAMILIES[family][1] | changes), dtype=dtype)
    with torch.no_grad():
        for each in model.parameters():  # or all norms and biases would be alike
            each.add_(torch.randn_like(each), alpha=0.1)
    return model


def batch(family):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(1, 50, (4, 6), generator=generator)
    if family == "vit":
        return {
            "pixel_values": torch.randn(4, 3, 8, 8, generator=generator),
            "labels": ids[:, 0] % 2,
        }
    return {"input_ids": ids, "labels": ids[:, 0] % 2 if family == "classifier" else ids}


def spread(model, family, pipeline=2, **options):
    job = {"pipeline": pipeline, "micro": 2, "accumulation": 2}
    job["world_size"] = int(os.environ.get("WORLD_SIZE", 1))
    return ppc.parallelize(model.train(), example=batch(family), **job, **options)


def step(pipe, family):
    loss = pipe.train_step(batch(family))
    torch.optim.SGD(pipe.parameters(), lr=0.1).step()
    pipe.zero_grad()
    return loss


def tensors_in(folder):
    items = [x for each in folder.glob("*.safetensors") for x in files.load_file(each).items()]
    assert len(items) == len(dict(items))
    return dict(items)


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def assert_holds(pipe, reference):
    """With the buffers that no state dict has."""
    own, whole = (
        dict([*each.named_parameters(remove_duplicate=False), *each.named_buffers()])
        for each in (pipe, reference)
    )
    assert own
    assert_same({k: v.cpu() for k, v in own.items()}, {name: whole[name] for name in own})
