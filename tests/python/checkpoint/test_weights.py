"""Hugging Face folders, which each rank reads and writes for its own layers."""

import json
import os
import shutil
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest import mock

import ppc
import pytest
import torch
import torch.distributed as dist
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
from saving import assert_is_part_of, linears, pipeline, refused
from torch import nn

files = pytest.importorskip("safetensors.torch")


def rewrite(source, target, change):
    target.mkdir()
    shutil.copy(source / "config.json", target)
    tensors = {name: each.clone() for name, each in change(tensors_in(source)).items()}
    files.save_file(tensors, target / "model.safetensors", {"format": "pt"})


def in_and_out(rank, family, folder):
    reference = kind_of(family).from_pretrained(folder / "in", dtype=torch.float32)
    model = make(family, "meta")
    with (
        mock.patch.object(torch.Tensor, "normal_", side_effect=AssertionError)
        if family == "llama"
        else nullcontext()
    ):
        pipe = spread(model, family, pretrained=folder / "in")
    assert_holds(pipe, reference)
    assert any(each.is_meta for each in model.parameters())
    torch.testing.assert_close(step(pipe, family).cpu(), reference(**batch(family)).loss.detach())

    pipe.save_pretrained(folder / "out", max_shard_bytes=4000)
    saved, report = kind_of(family).from_pretrained(folder / "out", output_loading_info=True)
    assert not any(report.values())
    assert_holds(pipe, saved)
    if state := pipe.full_state_dict():
        reference.load_state_dict(state)
        reference.save_pretrained(folder / "expected")
        assert_same(tensors_in(folder / "out"), tensors_in(folder / "expected"))
        for file in (folder / "expected").glob("*config.json"):
            assert json.loads((folder / "out" / file.name).read_text()) == json.loads(
                file.read_text()
            )
        for file in (folder / "out").glob("*.safetensors"):
            sizes = [each.nbytes for each in files.load_file(file).values()]
            assert len(sizes) == 1 or sum(sizes) <= 4000


@pytest.mark.parametrize("family", ["llama", "mixtral", "t5", "vit"])
def test_a_model_comes_in_and_goes_out_as_with_transformers(tmp_path, family):
    model = make(family, dtype=torch.bfloat16)
    if family == "llama":
        model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "in", max_shard_size=5000)
    run(2, in_and_out, family, tmp_path)


def a_meta_model_from_pretrained_is_never_random(rank, folder):
    kind = kind_of("llama")
    pipe = spread(model := kind.from_pretrained(folder / "llama", device_map="meta"), "llama")
    assert_holds(pipe, make("llama"))
    step(pipe, "llama")
    trained = [pipe.full_state_dict()]
    dist.broadcast_object_list(trained)
    again = spread(model, "llama", layers_per_stage=[1, 3])
    assert_same(again.state_dict(), {name: trained[0][name] for name in again.state_dict()})
    with refused("(?s)from_pretrained ties `lm_head.weight`.*tie_weights"):
        spread(kind.from_pretrained(folder / "twice", device_map="meta"), "llama")
    with refused("does not tell whether from_pretrained took"):
        spread(kind.from_pretrained(folder / "run", subfolder="best", device_map="meta"), "llama")


def a_new_head_is_initialized(rank, folder):
    heads = []
    for stages in (2, 1):
        model = make("classifier", "meta", seed=0 if stages == 2 else rank)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pipe = spread(model, "classifier", stages, pretrained=folder / "bare")
        said = any("no values for `score.weight`" in str(each.message) for each in caught)
        assert said == (rank == 0)
        state = {name: each.cpu() for name, each in pipe.state_dict().items()}
        heads += [state.pop("score.weight")] if "score.weight" in state else []
        whole = make("bare").state_dict(prefix="model.")
        assert_same(state, {name: whole[name] for name in state})
    assert 0.01 < heads[0].std() < 0.04
    return heads[0].tolist(), heads[-1].tolist()


REFUSALS = {
    "nowhere": "there is no folder or file",
    "lacking": "lacks `model.norm.weight`",
    "wide": r"has the shape \[.*\], but \[.*\] in",
    "quantized": "is quantized, as its config.json says",
    "fp8": "is quantized: `model.norm.weight` is torch.float8",
    "pickled": "(?s)has no safetensors.*pytorch_model.bin",
    "adapter": "holds an adapter, but the model has none",
    "truncated": "is damaged or cannot be read",
    "untied": "ties `lm_head.weight` to `model.embed_tokens.weight`, but they differ",
}


def a_refusal_changes_nothing(rank, folder):
    model = make("llama", "meta")
    with refused(REFUSALS["lacking"]):
        spread(model, "llama", pretrained=folder / "lacking")
    pipe = spread(model, "llama", pretrained=folder / "run/best")
    for name, text in REFUSALS.items():
        with refused(text):
            pipe.load_pretrained(folder / name)
    with refused("rank 1 loads `.*twice`, but rank 0"):
        pipe.load_pretrained(folder / ("twice" if rank else "llama"))
    assert_holds(pipe, make("llama", seed=1))
    pipe.load_pretrained(folder / "twice")
    assert_holds(pipe, make("llama"))


def the_hub_gives_only_the_shards_of_this_rank(rank, folder):
    from huggingface_hub.errors import EntryNotFoundError

    asked = {}

    def download(repository, name, revision):
        assert repository == "owner/llama"
        if not (folder / "llama" / name).exists():
            raise EntryNotFoundError(name)
        asked[name] = revision
        return str(folder / "llama" / name)

    with mock.patch("huggingface_hub.hf_hub_download", download):
        pipe = spread(make("llama", "meta"), "llama", pretrained="owner/llama@v2")
    assert_holds(pipe, make("llama"))
    index = json.loads((folder / "llama/model.safetensors.index.json").read_text())["weight_map"]
    needed = {index.get(name, index["model.embed_tokens.weight"]) for name in pipe.state_dict()}
    assert {name for name in asked if name.endswith(".safetensors")} == needed < {*index.values()}
    first, *later = asked.values()
    assert (first, set(later)) == ("v2", {"llama"})  # The file's folder is named after the commit.


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("sources")
    llama, norm, table = tmp_path / "llama", "model.norm.weight", "model.embed_tokens.weight"
    make("llama").save_pretrained(llama, max_shard_size=3000)
    make("llama").save_pretrained(tmp_path / "run")
    make("llama", seed=1).save_pretrained(tmp_path / "run/best")
    make("llama", intermediate_size=32).save_pretrained(tmp_path / "wide")
    make("bare").save_pretrained(tmp_path / "bare")
    changes = {
        "lacking": lambda old: {name: old[name] for name in old if name != norm},
        "fp8": lambda old: old | {norm: old[norm].to(torch.float8_e4m3fn)},
        "twice": lambda old: old | {"lm_head.weight": old[table]},
        "untied": lambda old: old | {"lm_head.weight": old[table] + 1},
        "quantized": dict,
        "truncated": dict,
    }
    for name, change in changes.items():
        rewrite(llama, tmp_path / name, change)
    (tmp_path / "quantized/config.json").write_text('{"quantization_config": {"bits": 4}}')
    os.truncate(tmp_path / "truncated/model.safetensors", 9000)
    (tmp_path / "pickled").mkdir()
    torch.save(make("llama").state_dict(), tmp_path / "pickled/pytorch_model.bin")
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text('{"peft_type": "LORA"}')
    return tmp_path


@pytest.mark.parametrize(
    "case",
    [
        a_meta_model_from_pretrained_is_never_random,
        a_refusal_changes_nothing,
        the_hub_gives_only_the_shards_of_this_rank,
    ],
)
def test_loading_gives_the_right_weights_or_refuses(sources, case):
    run(2, case, sources)


def test_a_new_head_is_the_same_on_any_layout(sources):
    (_, first_replica), (last_stage, second_replica) = run(2, a_new_head_is_initialized, sources)
    assert first_replica == second_replica == last_stage


def crash_at(count):
    """Lets that many changes to a folder through."""
    left = iter(range(count))

    def guarded(name):
        real = getattr(Path, name)

        def change(*arguments, **keywords):
            if next(left, None) is None:
                raise OSError("crashed")
            return real(*arguments, **keywords)

        return change

    return mock.patch.multiple(Path, **{x: guarded(x) for x in ("rename", "replace", "unlink")})


def saves_again(rank, folder):
    kind, out = kind_of("llama"), folder / "out"
    model = make("llama", "meta")
    pipe = spread(model, "llama", pretrained=out)
    with refused("pipe.save_pretrained"):
        model.save_pretrained(folder / "never")
    for limit in (3000, 10**9, 10**9):
        step(pipe, "llama")
        pipe.save_pretrained(out, max_shard_bytes=limit)
        assert_holds(pipe, kind.from_pretrained(out))
        index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
        others = {"config.json", "generation_config.json", "model.safetensors.index.json"}
        assert set(os.listdir(out)) - {*index.values()} == {"tokenizer.json", *others}
        dist.barrier()
    with refused("rank 1 and rank 0 do not see the same files"):
        pipe.save_pretrained(folder / f"rank{rank}")
    with refused("cannot save to"):
        pipe.save_pretrained(out / "tokenizer.json")

    old = kind.from_pretrained(out)
    new = make("llama", seed=5, rms_norm_eps=0.5)
    pipe = spread(make("llama", seed=5, rms_norm_eps=0.5), "llama")
    seen = []
    for count in range(100):
        target = folder / f"crash{count}"
        if rank == 0:
            shutil.copytree(out, target)
        with crash_at(count), suppress(ppc.Error):
            pipe.save_pretrained(target)
            break
        if rank == 0 and (target / "config.json").exists():
            found = kind.from_pretrained(target)
            seen.append(found.config.rms_norm_eps)
            assert_same(found.state_dict(), (new if seen[-1] == 0.5 else old).state_dict())
    assert seen or rank
    assert_same(kind.from_pretrained(target).state_dict(), new.state_dict())

    replicas = spread(make("llama", seed=2), "llama", 1)
    replicas.save_pretrained(out)
    assert [each.name for each in out.glob("model*")] == ["model.safetensors"]
    assert_holds(replicas, kind.from_pretrained(out))


def test_saving_again_replaces_the_weights_and_nothing_else(tmp_path):
    make("llama").save_pretrained(tmp_path / "out")
    (tmp_path / "out/tokenizer.json").write_text("{}")
    run(2, saves_again, tmp_path)


class Scales(nn.Module):
    """It has no reset_parameters."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(4))
        self.register_buffer("keep", torch.ones(4, dtype=torch.bool))

    def forward(self, x):
        return x * self.scale * self.keep


def plain(seed=0, device="cpu"):
    with torch.device(device):
        net = linears(3, seed).append(Scales())
    net[2].weight = net[0].weight
    return net


def plain_layers(rank, folder):
    pipe = pipeline(plain(device="meta"), pretrained=folder / "net.safetensors")
    assert_is_part_of(pipe, plain())
    pipe.save_pretrained(folder / "out")
    assert_same(tensors_in(folder / "out"), plain().state_dict())
    pipe = pipeline(plain(seed=1), (1, 3), pretrained=folder / "out")
    assert_is_part_of(pipe, plain())
    with refused("the model has no `3.keep`, `3.scale`"):
        pipeline(plain()[:3], (1, 2), pretrained=folder / "out")


def test_plain_layers_use_their_own_names(tmp_path):
    files.save_model(plain(), tmp_path / "net.safetensors")
    run(2, plain_layers, tmp_path)


def test_what_from_pretrained_keeps_in_float32_is_not_rounded(tmp_path):
    make("t5").save_pretrained(tmp_path)
    model = make("t5", "meta", dtype=torch.float16)
    pipe = spread(model, "t5", 1, pretrained=tmp_path)
    assert_holds(pipe, kind_of("t5").from_pretrained(tmp_path, dtype=torch.float16))


def test_layers_cut_by_hand_from_a_meta_model_wait_for_their_weights(tmp_path):
    make("llama", hidden_size=4).save_pretrained(tmp_path)
    model = kind_of("llama").from_pretrained(tmp_path, device_map="meta")
    pipe = pipeline([each.mlp for each in model.model.layers], (2,))
    with refused("nothing has set it"):
        pipe.full_state_dict()
