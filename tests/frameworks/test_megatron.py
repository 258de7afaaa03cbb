"""Compares ppc's stages with those that megatron-core builds."""

import json
import random

from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig

LETTERS = {"embedding": "E", "block": "t", "decoder": "t", "prediction": "m", "mtp": "m"}
LETTERS |= {"head": "L", "loss": "L", "empty": ""}


def our_stages(ppc, layers, ranks, flags):
    """Each stage as in a layout string, or None if the flags are refused."""
    text = f"--num-layers {layers} --hidden-size 8 --num-attention-heads 2 --micro-batch-size 1 "
    text += f"--global-batch-size {ranks} --pipeline-model-parallel-size {ranks} {flags}"
    words = ["--megatron", text, "--nodes", 1, "--devices", ranks, "-o", "m.json"]
    if ppc.run("import", *words, status=None).returncode != 0:
        return None
    model = json.loads((ppc.folder / "m.json").read_text())
    letters = iter(
        [
            LETTERS[layer["name"].split("_")[0]]
            for layer in model["layers"]
            for _ in range(layer.get("repeat", 1))
        ]
    )
    return [
        "".join(next(letters) for _ in range(n)) for n in model["partition"]["layers_per_stage"]
    ]


def random_layout(chance):
    def piece():
        count = chance.randint(0, 3)
        group = "".join(chance.choices(["t", "|", "t*2", ","], k=chance.randint(1, 3)))
        usual = ["t", "|", "t|", ",", f"t*{count}", f"|*{count}", f"({group})*{count}"]
        return chance.choice(usual if chance.random() < 0.96 else "()*2 EmL")

    middle = "".join(piece() for _ in range(chance.randint(1, 7)))
    return "Et" + middle + chance.choice(["", "", "m", "m|", "|mm", "m|m"]) + "L"


def their_layout(layout, ranks):
    stages = PipelineParallelLayerLayout.parse_str_to_list(layout)
    stages = ["".join(LETTERS[layer.name] for layer in stage) for stage in stages]
    counts = "".join(stages).count("t"), "".join(stages).count("m")
    PipelineParallelLayerLayout(layout, ranks).validate_layer_layout(*counts)
    return stages, counts


def test_layouts(ppc):
    chance, accepted = random.Random(0), 0
    for _ in range(600):
        layout, ranks = random_layout(chance), chance.randint(2, 3)
        try:
            theirs, (layers, predictions) = their_layout(layout, ranks)
        except AssertionError:
            theirs, layers, predictions = None, *counts_if_it_parses(layout)
        flags = f"--mtp-num-layers {predictions} --pipeline-model-parallel-layout '{layout}'"
        assert our_stages(ppc, layers, ranks, flags) == theirs, (layout, ranks)
        accepted += theirs is not None
    assert 100 < accepted < 500


def counts_if_it_parses(layout):
    try:
        names = [x.name for s in PipelineParallelLayerLayout.parse_str_to_list(layout) for x in s]
    except AssertionError:
        return 1, 0
    return names.count("decoder"), names.count("mtp")


def their_split(layers, ranks, chunks, first, last, embedding, loss):
    config = TransformerConfig(
        num_layers=layers,
        hidden_size=8,
        num_attention_heads=2,
        pipeline_dtype="float32",
        pipeline_model_parallel_size=ranks,
        virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
        num_layers_in_first_pipeline_stage=first,
        num_layers_in_last_pipeline_stage=last,
        account_for_embedding_in_pipeline_split=embedding,
        account_for_loss_in_pipeline_split=loss,
    )
    places = [
        (chunk if chunks > 1 else None, rank) for chunk in range(chunks) for rank in range(ranks)
    ]
    split = [get_num_layers_to_build(config, *place) for place in places]
    assert min(split) >= 0  # It lets the ends take more layers than there are.
    return split


def test_layer_splits(ppc):
    chance, accepted = random.Random(0), 0
    for _ in range(1000):
        ranks, chunks = chance.randint(2, 5), chance.choice([1, 1, 2, 3])
        first, last = (chance.choice([None, None, chunks, 2 * chunks, 3]) for _ in range(2))
        embedding, loss = (chance.random() < 0.2 for _ in range(2))
        middle = (ranks - bool(first) - bool(last)) * chunks * chance.randint(1, 3)
        layers = middle + (first or 0) + (last or 0) - embedding - loss
        layers = max(1, layers + chance.choice([0, 0, 0, 1, -1, -ranks]))
        try:
            theirs = their_split(layers, ranks, chunks, first, last, embedding, loss)
        except (AssertionError, ValueError):
            theirs = None
        flags = f"--num-virtual-stages-per-pipeline-rank {chunks}"
        flags += f" --decoder-first-pipeline-num-layers {first}" * bool(first)
        flags += f" --decoder-last-pipeline-num-layers {last}" * bool(last)
        flags += " --account-for-embedding-in-pipeline-split" * embedding
        flags += " --account-for-loss-in-pipeline-split" * loss
        ours = our_stages(ppc, layers, ranks, flags)
        assert (ours and [stage.count("t") for stage in ours]) == theirs, (layers, ranks, flags)
        accepted += theirs is not None
    assert 200 < accepted < 800
