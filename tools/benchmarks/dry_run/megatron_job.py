"""One training step of a megatron-core GPT of Llama 3 70B's sizes, with the distributed optimizer.

torchrun --nnodes 8 --nproc-per-node 8 megatron_job.py --tensor 8 --pipeline 4
"""

import argparse
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import TransformerConfig

VOCABULARY = 128256


def llama(arguments: argparse.Namespace) -> DistributedDataParallel:
    config = TransformerConfig(
        num_layers=arguments.layers,
        hidden_size=8192,
        ffn_hidden_size=28672,
        num_attention_heads=64,
        num_query_groups=8,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        tensor_model_parallel_size=arguments.tensor,
        pipeline_model_parallel_size=arguments.pipeline,
        finalize_model_grads_func=finalize_model_grads,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        VOCABULARY,
        arguments.length,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="rope",
        rotary_base=500000,
    )
    buffers = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=True
    )
    return DistributedDataParallel(config, buffers, Float16Module(config, model.cuda()))


def batches(length: int) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    while True:
        yield torch.randint(VOCABULARY, (1, length + 1), generator=generator).cuda()


def mean_loss(losses: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    loss = losses.float().mean()
    return loss, {"loss": loss.detach().clone()}


def forward_step(data: Iterator[torch.Tensor], model: DistributedDataParallel) -> tuple[Any, Any]:
    tokens = next(data)
    return model(tokens[:, :-1], None, None, labels=tokens[:, 1:]), mean_loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor", type=int, default=8)
    parser.add_argument("--pipeline", type=int, default=4)
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--length", type=int, default=4096)
    arguments = parser.parse_args()

    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(arguments.tensor, arguments.pipeline)
    model_parallel_cuda_manual_seed(0)
    model = llama(arguments)
    settings = OptimizerConfig(
        lr=1e-4, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True
    )
    optimizer = get_megatron_optimizer(settings, [model])

    model.zero_grad_buffer()
    optimizer.zero_grad()
    losses = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=batches(arguments.length),
        model=model,
        num_microbatches=arguments.microbatches,
        seq_length=arguments.length,
        micro_batch_size=1,
    )
    _, norm, _ = optimizer.step()
    if dist.get_rank() == dist.get_world_size() - 1:
        print(f"loss {losses[-1]['loss'].item():.3f}, gradient norm {norm:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
