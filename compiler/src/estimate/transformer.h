// Writes a transformer as a model's layers, with estimated costs.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "estimate/training.h"

namespace ppc::estimate {

struct LayerChoice {
  // As in a Megatron layout, with `-` for a layer that only passes its input on.
  char letter = 't';
  Block block = {};  // for `t`
  bool recompute = false;

  auto operator<=>(const LayerChoice&) const = default;
};

// Each stage is written as in a Megatron layout, such as "Ett". An empty one gets a `-`.
std::vector<LayerChoice> ChooseLayers(const Architecture& model,
                                      std::span<const std::string> stages, int64_t recomputed);
// All of a model's layers, as one such stage.
std::string AllLetters(const Architecture& model);

// Replaces the model's data, layers and ties, and marks it as estimated. `rows` are those that the
// layers after the embedding expect.
void WriteTransformer(const Training& training, std::span<const LayerChoice> layers,
                      v1::Model& model, const std::string& rows = "b");

// Why the sizes do not fit each other, or the axes that divide them.
struct Misfit {
  Code code = Code::kShapeMismatch;
  std::string message;
  std::string help;
};
std::optional<Misfit> FindMisfit(const Training& training);

}  // namespace ppc::estimate
