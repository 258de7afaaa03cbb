#!/bin/bash
# A Megatron launch script, for `ppc import --megatron` to read.
GPUS_PER_NODE=8
NODES=${NODES:-4}
PP=4

MODEL_ARGS=(
  --num-layers 30
  --hidden-size 4096
  --num-attention-heads 32
  --seq-length 2048
  --max-position-embeddings 2048
  --vocab-size 50257
  --bf16
)

PARALLEL_ARGS="
  --tensor-model-parallel-size 2 \
  --sequence-parallel \
  --pipeline-model-parallel-size $PP \
  --pipeline-model-parallel-layout Et*3|(t*4|)*6,t*3L"

torchrun --nnodes "$NODES" --nproc_per_node $GPUS_PER_NODE pretrain_gpt.py \
  "${MODEL_ARGS[@]}" $PARALLEL_ARGS \
  --micro-batch-size 1 \
  --global-batch-size $((PP * 32)) \
  --lr 3e-4 \
  --save "$CHECKPOINTS"
