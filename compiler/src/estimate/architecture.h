// The sizes of a transformer: an embedding, blocks and a head.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ppc/schemas/diagnostic.h"

namespace ppc::estimate {

// What may differ from one block to the next.
struct Block {
  bool attends = true;
  int64_t attention_window = 0;  // 0: the whole sequence
  // The width of the MLP that every token passes: a dense block's, or the shared experts'. 0: none.
  int64_t feed_forward = 0;
  bool has_experts = false;

  // Parameters beyond two norms and what the sizes imply; negative where there are fewer. Every
  // token is multiplied with the matrices, and the tensor axis divides them.
  int64_t other_vectors = 0;
  int64_t other_matrices = 0;
  int64_t other_activations = 0;  // the values that those matrices keep for each token

  auto operator<=>(const Block&) const = default;
};

// Attention that reaches its queries, keys and values through narrow projections.
struct LatentAttention {
  int64_t query_rank = 0;  // 0: queries are projected at once
  int64_t key_value_rank = 0;
  int64_t rotary_size = 0;  // added to head_size in each query and key
  int64_t value_size = 0;

  explicit operator bool() const { return key_value_rank != 0; }
};

struct Architecture {
  std::string name;
  Location where;
  std::vector<Block> blocks;
  int64_t prediction_layers = 0;  // for multi-token prediction; each holds a copy of the last block

  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t key_value_heads = 0;
  int64_t head_size = 0;  // 0: hidden / heads
  LatentAttention latent;
  bool causal = true;
  bool query_key_norm = false;  // of each head; under latent attention, of the narrow projections
  bool query_key_value_bias = false;
  bool output_bias = false;

  bool gated = false;
  bool feed_forward_bias = false;  // in the experts too
  bool norm_bias = false;
  bool attention_dropout = false;
  bool hidden_dropout = false;

  int64_t experts = 0;  // in each block that has any
  int64_t experts_per_token = 0;
  int64_t expert_feed_forward = 0;

  int64_t vocabulary = 0;  // 0 for a model that looks up no tokens
  int64_t classes = 0;     // the width of the head, if it is not the vocabulary
  int64_t longest_sequence = 0;
  bool learned_positions = false;
  bool tied = false;
  // Parameters beyond the tables and the last norm, such as a vision tower's. They take no time.
  int64_t other_embedding_parameters = 0;
  int64_t other_head_parameters = 0;

  int64_t layers() const { return static_cast<int64_t>(blocks.size()); }
  int64_t HeadSize() const { return head_size != 0 ? head_size : hidden / heads; }
};

// Counts are doubles, so that no input can overflow them.
struct Parameters {
  double split = 0;   // divided over the tensor axis
  double whole = 0;   // on every rank of it
  double expert = 0;  // divided over the expert axis, and the experts' tensor axis

  double total() const { return split + whole + expert; }
};

Parameters OfEmbedding(const Architecture& model);
Parameters OfBlock(const Architecture& model, const Block& block);
Parameters OfPrediction(const Architecture& model);
Parameters OfHead(const Architecture& model);  // with its table, even if that is tied

// A tied table counts once.
int64_t CountParameters(const Architecture& model);

}  // namespace ppc::estimate
