// How a job trains, besides its sizes: what it shards, recomputes and overlaps.
#pragma once

#include <cstdint>

#include "ppc/compiler/framework.h"

namespace ppc::estimate {

// What is dropped after the forward pass, and computed again for the backward.
struct Recomputation {
  static constexpr int64_t kAll = INT64_MAX;

  int64_t blocks = 0;  // this many whole ones, from the start of each stage
  // Parts of each other block. The names in brackets are those of Megatron's --recompute-modules.
  bool attention = false;          // (core_attn)
  bool latent_projection = false;  // (mla_up_proj)
  bool norms = false;              // (layernorm)
  bool mlp = false;                // (mlp), in blocks without experts
  bool shared_experts = false;     // (shared_experts)
  bool expert_activation = false;  // (moe_act)
  bool experts = false;            // (moe), with the shared ones

  bool operator==(const Recomputation&) const = default;
};

struct Method {
  Framework framework = Framework::kPpc;
  bool sequence_parallel = false;
  int64_t expert_parallel = 1;
  int64_t expert_tensor = 0;  // the tensor axis of the experts; 0: that of the other weights

  int zero = 0;       // the ZeRO stage: optimizer state from 1, gradients from 2, weights at 3
  int64_t shard = 0;  // the neighbouring replicas that share out one copy; 0: all
  int optimizer_moments = 2;
  bool f32_gradients = false;
  bool keeps_gradient_copy = false;  // in the weights' dtype, beside the sum in f32
  bool optimizer_offloaded = false;
  double optimizer_bytes = 0;  // on the device for each parameter; 0: what the above imply
  bool weights_offloaded = false;
  bool under_deepspeed = false;  // also in a job of Megatron-DeepSpeed
  double buffer_elements = 5e8;  // in which DeepSpeed's ZeRO gathers gradients and weights

  bool fp8 = false;           // for the blocks' matrix products
  bool fp8_weights = false;   // Their weights are kept in no wider type.
  bool score_matrix = false;  // Attention is not fused, and so keeps its scores.
  bool f32_scores = false;    // Its softmax then runs in f32.
  bool dense_mask = false;    // Each forward gets a mask of all pairs of tokens.
  bool unfused_gate = false;  // in Megatron, where it is otherwise fused
  Recomputation recompute;

  // Whether these collectives run beside the compute.
  bool overlaps_gradients = false;  // their reduction, with the last backward pass
  bool overlaps_weights = false;    // their gathering, with the first forward pass
  bool overlaps_tensor = false;     // those of sequence parallelism, with their matrix products
};

}  // namespace ppc::estimate
