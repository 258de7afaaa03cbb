// The decoder families that ppc reads without Python: which key gives each size, and its default.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "estimate/architecture.h"
#include "frontends/hugging_face_keys.h"

namespace ppc::importer {

inline constexpr Key kNo{};
inline constexpr Key kYes{"", 1};

// What a row leaves out is as in Llama.
struct Family {
  struct Names {
    std::string_view layers = "num_hidden_layers";
    std::string_view hidden = "hidden_size";
    std::string_view heads = "num_attention_heads";
    std::string_view positions = "max_position_embeddings";
  };
  struct Defaults {
    int64_t layers, hidden, heads, vocabulary, positions;
  };
  struct Biases {
    Key query_key_value{"attention_bias"};
    Key output{"attention_bias"};
    Key feed_forward;
  };
  struct Windows {
    Key size;
    Key are_on = kYes;
    bool reads_layer_types = false;
    // Which layers have one, unless `layer_types` says. Null: all.
    bool (*has_one)(ConfigKeys&, int64_t layer) = nullptr;
  };
  struct Experts {
    Key count, per_token, width;
    Key shared_count;  // of experts with that width
    Key shared_width;
    Key dense_first;
    bool reads_sparse_step = false;  // and `mlp_only_layers`
  };

  std::string_view model_type;
  std::string_view class_name;  // before "ForCausalLM", if it is not the model type
  Names names;
  Defaults defaults;
  Key feed_forward;  // 0 by default: four times the hidden size
  bool gated = true;
  Key key_value_heads{"num_key_value_heads"};  // 0: the heads
  Key head_size{"head_dim"};                   // 0: hidden / heads
  bool latent = false;
  Biases biases;
  bool norm_bias = false;
  int64_t norms = 2;    // with weights, in a block
  Key head_norm;        // of queries and keys, with weights that the heads share
  Key projection_norm;  // likewise, with weights for each head
  bool learned_positions = false;
  bool tied = false;
  Key attention_dropout{"attention_dropout"};
  Key hidden_dropout;
  Windows windows;
  Experts experts;
  // Switches that the row holds for only at their defaults.
  std::array<Key, 3> fixed;
  // Adds what the family alone has. Returns the name of a key that it cannot model, or nothing.
  std::string_view (*finish)(ConfigKeys&, estimate::Architecture&) = nullptr;
};

std::span<const Family> Families();

}  // namespace ppc::importer
