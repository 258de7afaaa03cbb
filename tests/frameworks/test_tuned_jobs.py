"""The frameworks accept what `ppc tune` prints for them, and read the same layout from it."""

import itertools
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.utils import partition_balanced, partition_uniform
from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.training import arguments
from megatron.training.argument_utils import core_transformer_config_from_args

JOBS = runpy.run_path(Path(__file__).parents[1] / "tools" / "cli" / "tuned_jobs.py")


def read_flags(flags, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "16")
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    monkeypatch.setattr(arguments, "get_device_arch_version", lambda: 8)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (8, 0))
    # Fusions are no part of a layout, and need Transformer Engine.
    monkeypatch.setattr(sys, "argv", ["pretrain_gpt.py", *shlex.split(flags), "--no-rope-fusion"])
    args = arguments.validate_args(arguments.parse_args())
    return args, core_transformer_config_from_args(args)


def count_blocks(config, chunk, rank):
    if config.pipeline_model_parallel_layout is None:
        return get_num_layers_to_build(config, chunk, rank)
    return config.pipeline_model_parallel_layout.layout[rank][chunk or 0].count(LayerType.decoder)


@pytest.mark.parametrize("name", JOBS["CONFIGS"])
def test_megatron(ppc, name, monkeypatch):
    for memory in (12, 70):
        words = ("--for", "megatron", "--top", 20, "--memory-gib", memory)
        for layout in JOBS["tune"](ppc, name, *words)["layouts"]:
            args, config = read_flags(layout["flags"], monkeypatch)
            chunks = layout["stages_per_rank"]
            assert args.data_parallel_size == layout["data"]
            assert (config.virtual_pipeline_model_parallel_size or 1) == chunks
            blocks = [
                count_blocks(config, chunk if chunks > 1 else None, rank)
                for chunk in range(chunks)
                for rank in range(layout["pipeline"])
            ]
            blocks[0] += 1
            blocks[-1] += 1
            assert blocks == layout["layers_per_stage"]


def test_deepspeed(ppc, monkeypatch):
    monkeypatch.setattr("deepspeed.runtime.config.dist.get_rank", lambda: 0)
    layouts = JOBS["tune"](ppc, "gpt2", "--for", "deepspeed")["layouts"]
    assert len(layouts) == 5
    for layout in layouts:
        axes = SimpleNamespace(get_data_parallel_world_size=lambda data=layout["data"]: data)
        config = DeepSpeedConfig(layout["config"], axes)
        assert config.gradient_accumulation_steps == layout["accumulation"]
        assert config.zero_optimization_stage == layout["zero"]
        if layout["pipeline"] == 1:
            continue
        if "uniform" in layout["remarks"][0]:
            cuts = partition_uniform(26, layout["pipeline"])
        else:
            cuts = partition_balanced([0, *[1] * 24, 0], layout["pipeline"])
        assert [b - a for a, b in itertools.pairwise(cuts)] == layout["layers_per_stage"]
