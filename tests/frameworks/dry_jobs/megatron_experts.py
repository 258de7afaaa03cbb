"""A megatron-core mixture of experts: tensor 2, interleaved pipeline 2, data 2 and expert 2.

torchrun --nproc-per-node 8 megatron_experts.py
"""

import os

import torch
import torch.distributed as dist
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
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig

VOCABULARY, LENGTH, MICROBATCHES, CHUNKS = 32000, 1024, 4, 2
LAYOUT = {
    "tensor_model_parallel_size": 2,
    "pipeline_model_parallel_size": 2,
    "virtual_pipeline_model_parallel_size": CHUNKS,
    "expert_model_parallel_size": 2,
}


def sequence_parallel_norm(config, hidden_size, eps):
    """Experts need sequence parallelism, which the local spec's norm refuses without Apex."""
    norm = torch.nn.LayerNorm(hidden_size, eps)
    norm.returns_residual = False
    for parameter in norm.parameters():
        parameter.sequence_parallel = True
    return norm


def model_chunk(config, chunk):
    layer = get_gpt_layer_local_spec(num_experts=config.num_moe_experts, moe_grouped_gemm=False)
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = sequence_parallel_norm
    model = GPTModel(
        config,
        TransformerBlockSubmodules(layer_specs=[layer], layer_norm=sequence_parallel_norm),
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
        share_embeddings_and_output_weights=True,
        vp_stage=chunk,
    )
    buffers = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=True
    )
    return DistributedDataParallel(config, buffers, Float16Module(config, model.cuda()))


def batches():
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    while True:
        yield torch.randint(VOCABULARY, (1, LENGTH + 1), generator=generator).cuda()


def mean_loss(losses):
    loss = losses.float().mean()
    return loss, {"loss": loss.detach().clone()}


def forward_step(data, model):
    tokens = next(data)
    positions = torch.arange(LENGTH, device="cuda")[None]
    return model(tokens[:, :-1], positions, None, labels=tokens[:, 1:]), mean_loss


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(**LAYOUT)
    model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=2048,
        num_attention_heads=16,
        num_moe_experts=4,
        moe_router_topk=2,
        moe_aux_loss_coeff=0.01,
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=False,
        add_bias_linear=False,
        sequence_parallel=True,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        # With two stages, both neighbours are one rank, so each direction needs its own order.
        batch_p2p_comm=False,
        overlap_p2p_comm=True,
        finalize_model_grads_func=finalize_model_grads,
        **LAYOUT,
    )
    chunks = [model_chunk(config, chunk) for chunk in range(CHUNKS)]
    settings = OptimizerConfig(
        lr=1e-4, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True
    )
    optimizer = get_megatron_optimizer(settings, chunks)
    data = [batches() for _ in chunks]
    for _ in range(2):
        for chunk in chunks:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=data,
            model=chunks,
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=1,
        )
        _, norm, _ = optimizer.step()
        if losses:
            print(f"loss {losses[-1]['loss'].item():.3f}, gradient norm {norm:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    main()
