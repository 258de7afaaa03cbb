"""Runs Megatron's own parser, checks and model builder on the CPU.

For each line of flags on standard input, it writes N.log with the table of arguments, and prints
the number of parameters.
"""

import contextlib
import os
import shlex
import sys
from unittest import mock

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tokenizers.utils.build_tokenizer import vocab_size_with_padding
from megatron.core.transformer.identity_op import IdentityOp
from megatron.training import arguments
from megatron.training.argument_utils import core_transformer_config_from_args


def count_parameters(args):
    """Of the whole model, which is built on one rank."""
    rows = vocab_size_with_padding(
        args.vocab_size, args.make_vocab_size_divisible_by, args.tensor_model_parallel_size, False
    )
    args.tensor_model_parallel_size = args.pipeline_model_parallel_size = 1
    args.expert_model_parallel_size = args.expert_tensor_parallel_size = 1
    args.tensor_parallel_num_weight_shards = args.expert_tensor_parallel_num_weight_shards = None
    args.tensor_parallel_num_sequence_shards = args.virtual_pipeline_model_parallel_size = None
    args.sequence_parallel = False
    config = core_transformer_config_from_args(args)
    block = get_gpt_decoder_block_spec(config, False, normalization=args.normalization)
    if args.multi_latent_attention:  # Its core needs Transformer Engine, and has no parameters.
        for layer in block.layer_specs:
            layer.submodules.self_attention.submodules.core_attention = IdentityOp
    model = GPTModel(
        config,
        block,
        vocab_size=rows,
        max_sequence_length=args.max_position_embeddings,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
    )
    return sum(parameter.numel() for parameter in model.parameters())


def main():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    parallel_state.initialize_model_parallel()
    os.environ.update(WORLD_SIZE="8", CUDA_DEVICE_MAX_CONNECTIONS="1")
    for number, line in enumerate(sys.stdin):
        sys.argv[1:] = shlex.split(line)
        with open(f"{number}.log", "w") as log, contextlib.redirect_stdout(log):
            count = count_parameters(arguments.validate_args(arguments.parse_args()))
        print(count)


if __name__ == "__main__":
    with (
        mock.patch.object(arguments, "get_device_arch_version", lambda: 9),
        mock.patch.object(torch.cuda, "current_device", lambda: "cpu"),
        mock.patch.object(torch.cuda, "Stream"),
    ):
        main()
