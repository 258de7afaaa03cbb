"""Builds a Hugging Face model on the meta device, and describes it for `ppc import`.

The build embeds this file in the `ppc` command, which runs it in the user's Python. The request
comes on standard input and the answer goes to standard output, both as JSON.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# With these, transformers would load code or kernels from elsewhere.
DROPPED_KEYS = re.compile(r"auto_map|quantization_config|_?(attn|experts)_implementation.*")
HEADS = ("MaskedLM", "ImageTextToText", "Seq2SeqLM", "SpeechSeq2Seq", "CausalLM")
ATTENTION = re.compile(r"Attention|Attn|MLA$")
OTHER_ATTENTION = re.compile(r"Linear|Lightning|Delta|Mamba|Rwkv|Cross")
MLP = re.compile(r"(?i)mlp|feed_?forward|ffn|shared_expert|dense_?relu|intermediate|^fc\d|^output")
TOWER = re.compile(r"vision|visual|audio|image|speech|projector|embed")


class RefusedError(Exception):
    """Its arguments are a kind, for which ppc has the words, and a detail."""


def without_dropped_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {k: without_dropped_keys(v) for k, v in value.items() if not DROPPED_KEYS.fullmatch(k)}


def load_config(saved: dict[str, Any]) -> Any:
    import transformers

    if saved["model_type"] not in transformers.CONFIG_MAPPING:
        raise RefusedError("remote" if saved.get("auto_map") else "unknown", saved["model_type"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(without_dropped_keys(saved)))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def choose_class(config: Any, saved: dict[str, Any]) -> Any:
    """The class that the config names, or else the family's with that head, or its usual head."""
    import transformers

    name = (saved.get("architectures") or [""])[0]
    named = getattr(transformers, name, None)
    if isinstance(named, type) and isinstance(config, getattr(named, "config_class", None) or ()):
        return named
    head = "CausalLM" if name.endswith("LMHeadModel") else name.rpartition("For")[2]
    usual = [each for each in HEADS if each != "MaskedLM" or not getattr(config, "is_decoder", 0)]
    needs_own_code = name and saved.get("auto_map") and head != "ConditionalGeneration"
    others = [] if needs_own_code else [*(f"AutoModelFor{each}" for each in usual), "AutoModel"]
    for auto in (f"AutoModelFor{head}", *others):
        classes = getattr(getattr(transformers, auto, None), "_model_mapping", {})
        if type(config) in classes:
            found = classes[type(config)]
            return found[0] if isinstance(found, (tuple, list)) else found
    if needs_own_code:
        raise RefusedError("remote", name)
    raise RefusedError("failed", "the config names no class of transformers in `architectures`")


def setting(holders: Iterable[Any], names: str, kind: Any = int) -> Any:
    """The first value of this kind, above 0, that a holder has under one of the names; or 0."""
    for holder in holders:
        for name in names.split():
            try:
                value = getattr(holder, name)
            except Exception:  # A config raises its own error for a size that differs by layer.
                continue
            if isinstance(value, kind) and not isinstance(value, bool) and value > 0:
                return value
    return 0


def total(parameters: Iterable[Any]) -> int:
    return sum(each.numel() for each in parameters)


def is_within(path: str, parents: Iterable[str]) -> bool:
    return any(path == each or path.startswith(f"{each}.") for each in parents)


def find_matrices(module: Any) -> dict[str, Any]:
    """The weights that every token is multiplied with, or some tokens in an expert."""
    return {
        f"{path}.{name}".lstrip("."): weight
        for path, owner in module.named_modules()
        if not re.search("Norm|Embedding", type(owner).__name__)
        for name, weight in owner.named_parameters(recurse=False)
        if weight.dim() > 1 and min(weight.shape[:2]) > 1 and "bias" not in name
    }


def find_stacks(model: Any, text: Any) -> dict[str, list[Any]]:
    """The lists of repeated blocks that the main input passes, by their paths."""
    import torch

    lists: dict[str, list[Any]] = {}
    for path, module in model.named_modules():
        is_list = isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))
        if is_list and not is_within(path, lists):
            blocks = [each for each in module if any(each.children()) and find_matrices(each)]
            lists |= {path: blocks} if blocks else {}
    if not lists:
        raise RefusedError("failed", f"{type(model).__name__} has no list of repeated blocks")

    def rank(path: str) -> tuple[bool, bool, int]:
        has_depth = len(lists[path]) == setting([text], "num_hidden_layers")
        return not TOWER.search(path), has_depth, total(model.get_submodule(path).parameters())

    chosen = {max(lists, key=rank)}
    if getattr(model.config, "is_encoder_decoder", False):
        for side in ("encoder", "decoder"):
            paths = [path for path in lists if side in path.split(".")]
            chosen |= {max(paths, key=rank)} if paths else set()
    return {path: lists[path] for path in sorted(chosen, key=lambda each: "decoder" in each)}


def find_attention(block: Any) -> tuple[str, Any]:
    """A block's own softmax attention, with its path; the outermost of nested ones."""
    for path, module in block.named_modules():
        name = type(module).__name__
        if not path or "cross" in path or not ATTENTION.search(name):
            continue
        # The word may be the family's, as in Kimi Linear.
        is_other = OTHER_ATTENTION.search(name) and not hasattr(module, "num_key_value_groups")
        if not is_other and find_matrices(module):
            return path, module
    return "", None


def describe_attention(blocks: list[Any], text: Any, hidden: int) -> dict[str, Any]:
    """By the smallest attention; what larger ones add counts among a block's other matrices."""
    found = [module for _, module in map(find_attention, blocks) if module is not None]
    if not found:  # The tensor axis must still divide something.
        heads = setting([text], "num_heads") or hidden
        return {"heads": heads, "key_value_heads": heads, "head_size": 1}
    own = list(min(found, key=lambda each: total(each.parameters())).modules())
    heads = setting([*own, text], "num_attention_heads num_heads n_heads n_head") or 1
    groups = setting(own, "num_key_value_groups")
    shared = (
        heads // groups if groups else setting([*own, text], "num_key_value_heads num_kv_heads")
    )
    size = setting([*own, text], "qk_nope_head_dim head_dim attention_head_size key_value_proj_dim")
    latent = ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "v_head_dim")
    return {
        "heads": heads,
        "key_value_heads": shared if shared and heads % shared == 0 else heads,
        "head_size": size or max(1, hidden // heads),
        "query_key_norm": any(hasattr(each, "q_norm") for each in own),
        **({name: setting(own, name) for name in latent} if setting(own, "kv_lora_rank") else {}),
    }


def find_window(attention: Any, text: Any, layer: int) -> int:
    types = getattr(text, "layer_types", None) or ()
    kind = types[layer] if layer < len(types) else "sliding"
    if "chunked" in kind:
        return int(setting([text], "attention_chunk_size"))
    if "sliding" not in kind or not getattr(text, "use_sliding_window", True):
        return 0
    return int(setting([attention, text], "sliding_window"))


def class_around(block: Any, weight: str) -> str:
    """Of the module that holds the weight's layer."""
    return type(block.get_submodule(".".join(weight.split(".")[:-2]))).__name__


def describe_block(block: Any, counted: set[int], text: Any, layer: int) -> dict[str, Any]:
    """A parameter that an earlier block holds too is not counted again."""
    own = {id(each): each for each in block.parameters() if id(each) not in counted}
    counted.update(own)
    path, attention = find_attention(block)
    matrices = {name: each for name, each in find_matrices(block).items() if id(each) in own}
    routed = {n: each for n, each in matrices.items() if re.search(r"(?<!shared_)experts\.", n)}
    listed = {found[1] for name in routed if (found := re.search(r"experts\.\D*(\d+)\.", name))}
    experts = len(listed) or max((w.shape[0] for w in routed.values() if w.dim() == 3), default=0)
    routers = [
        name
        for name, each in matrices.items()
        if experts in each.shape and re.search(r"router|(^|\.)gate\.", name) and name not in routed
    ]
    mlp = {
        name: each
        for name, each in matrices.items()
        if name not in routers and not (experts and name in routed) and not is_within(name, [path])
        if MLP.search(name) or MLP.search(class_around(block, name))
    }
    first = {n: each for n, each in routed.items() if not re.search(r"experts\.\D*[1-9]", n)}
    sizes = [each.numel() for each in (mlp or first).values()]
    return {
        "parameters": total(own.values()),
        "matrices": total(each for name, each in matrices.items() if name not in routers),
        "mlp": total(mlp.values()),
        "routed": total(routed.values()) if experts else 0,
        "experts": experts,
        "gated": bool(sizes) and sum(sizes) % (3 * min(sizes)) == 0,
        "attends": attention is not None,
        "window": find_window(attention, text, layer) if attention is not None else 0,
        "shares": len(own) < len(list(block.parameters())),
    }


def describe_ends(
    model: Any, stacks: Iterable[str], counted: set[int], words: int
) -> dict[str, Any]:
    """What is outside the blocks: the head comes after the last list, and the rest goes first."""
    import torch

    def end(getter: str, kind: type) -> Any:
        try:
            module = getattr(model, getter)()
        except (NotImplementedError, AttributeError):
            return None
        return module if isinstance(module, kind) else None

    tables = [each for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    by_size = next((each for each in tables if each.num_embeddings == words), None)
    table = end("get_input_embeddings", torch.nn.Embedding) or by_size
    output = end("get_output_embeddings", torch.nn.Linear)
    modules = dict(model.named_modules())
    paths = list(modules)
    later = paths[max(map(paths.index, stacks)) :]
    head = [p for p in later if not is_within(p, stacks) and not TOWER.search(p)]
    if output is None:
        linear = [modules[p] for p in head if isinstance(modules[p], torch.nn.Linear)]
        output = linear[-1] if linear and model.base_model is not model else None
    owners = [*(modules[path] for path in head), *([output] if output is not None else [])]
    last = {id(p): p for each in owners for p in each.parameters(recurse=False)}
    last.pop(id(getattr(table, "weight", None)), None)
    last = {key: each for key, each in last.items() if key not in counted}
    first = [each for each in model.parameters() if id(each) not in counted | last.keys()]
    positions = [
        module.num_embeddings - (0 if module.padding_idx is None else module.padding_idx + 1)
        for path, module in modules.items()
        if isinstance(module, torch.nn.Embedding) and module.weight.requires_grad
        if re.search(r"position|wpe", path) and not re.search("vision|visual|audio", path)
    ]
    return {
        "vocabulary": 0 if table is None else table.num_embeddings,
        "table_width": 0 if table is None else table.embedding_dim,
        "classes": 0 if output is None else output.out_features,
        "tied": output is not None and table is not None and output.weight is table.weight,
        "positions": max(positions, default=0),
        "embedding": total(first),
        "head": total(last.values()),
    }


def is_causal(model: Any, text: Any, modules: list[Any]) -> bool:
    if getattr(text, "is_causal", True) is False:
        return False
    if getattr(text, "use_bidirectional_attention", False) in (True, "all"):
        return False
    return bool(model.can_generate()) or any(getattr(each, "is_causal", 0) for each in modules)


def describe(request: dict[str, Any]) -> dict[str, Any]:
    import torch

    config = load_config(request["config"])
    text = config.get_text_config(decoder=True) if config.sub_configs else config
    saved_vocabulary = setting([text], "vocab_size")
    if request["vocabulary"] and saved_vocabulary:
        text.vocab_size = request["vocabulary"]
        if setting([text], "pad_token_id") >= text.vocab_size:
            text.pad_token_id = 0
    with torch.device("meta"):
        model = choose_class(config, request["config"])._from_config(config)
    stacks = find_stacks(model, text)
    blocks = [block for stack in stacks.values() for block in stack]
    shapes = [each.shape for each in find_matrices(blocks[-1]).values()]
    hidden = setting([text], "hidden_size d_model") or min(shapes[-1][:2])
    counted: set[int] = set()
    modules = [module for block in blocks for module in block.modules()]
    described = [describe_block(each, counted, text, at) for at, each in enumerate(blocks)]
    patches = setting(model.modules(), "num_patches")
    dropouts = {
        "attention_dropout": "attention_dropout attention_probs_dropout_prob dropout_rate",
        "hidden_dropout": "hidden_dropout hidden_dropout_prob resid_pdrop dropout dropout_rate",
    }
    return {
        "class": type(model).__name__,
        "hidden": hidden,
        "stated_layers": setting([text], "num_hidden_layers"),
        "saved_vocabulary": saved_vocabulary,
        "longest_sequence": setting([text], "max_position_embeddings max_source_positions"),
        "patches": patches + any("cls_token" in name for name, _ in model.named_parameters()),
        "causal": len(stacks) == 1 and is_causal(model, text, modules),
        "norm_bias": any(
            isinstance(each, torch.nn.LayerNorm) and each.normalized_shape == (hidden,)
            for each in modules
        ),
        **{key: bool(setting([text], names, (int, float))) for key, names in dropouts.items()},
        "experts_per_token": setting(
            [text, *modules], "num_experts_per_tok top_k_experts moe_topk moe_top_k moe_k"
        )
        or setting(modules, "top_k"),
        "stacks": [len(stack) for stack in stacks.values()],
        "has_stages": bool(getattr(text, "depths", None) or getattr(text, "hidden_sizes", None)),
        "selects_keys": bool(setting([text], "index_topk")),
        "has_tower": any(
            isinstance(each, torch.nn.ModuleList)
            and not is_within(path, stacks)
            and find_matrices(each)
            for path, each in model.named_modules()
        ),
        "blocks": described,
        **describe_attention(blocks, text, hidden),
        **describe_ends(model, stacks, counted, setting([text], "vocab_size")),
    }


def main() -> None:
    request = json.load(sys.stdin.buffer)
    # Libraries print too.
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0", CUDA_VISIBLE_DEVICES="")
    missing = [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]
    try:
        if missing:
            raise RefusedError("missing", " and no ".join(missing))
        answer = describe(request)
    except RefusedError as error:
        answer = {"refused": error.args[0], "detail": error.args[1]}
    except Exception as error:
        detail = " ".join(f"{type(error).__name__}: {error}".split())
        answer = {"refused": "failed", "detail": detail[:400]}
    answer["version"] = getattr(sys.modules.get("transformers"), "__version__", "")
    json.dump(answer, output)
    output.flush()
    os._exit(0)  # Python's own exit takes a second with these libraries.


if __name__ == "__main__":
    main()
