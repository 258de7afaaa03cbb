#include "estimate/architecture.h"

#include <algorithm>

#include "estimate/real.h"

namespace ppc::estimate {
namespace {

double Norm(const Architecture& model, int64_t width) {
  return Real(width) * (model.norm_bias ? 2 : 1);
}

void AddAttention(const Architecture& model, Parameters& block) {
  const double hidden = Real(model.hidden);
  const double heads = Real(model.heads);
  const double head_size = Real(model.HeadSize());
  block.whole += model.output_bias ? hidden : 0;
  if (!model.latent) {
    const double projected = (heads + 2 * Real(model.key_value_heads)) * head_size;
    block.split += hidden * (projected + heads * head_size);
    block.split += model.query_key_value_bias ? projected : 0;
    block.whole += model.query_key_norm ? 2 * Norm(model, model.HeadSize()) : 0;
    return;
  }
  const auto& [query_rank, key_value_rank, rotary_size, value_size] = model.latent;
  const double narrow = Real(query_rank) + Real(key_value_rank) + Real(rotary_size);
  block.whole += hidden * narrow + (model.query_key_value_bias ? narrow : 0);
  block.whole += model.query_key_norm ? Norm(model, query_rank + key_value_rank) : 0;
  block.split +=
      heads * ((query_rank != 0 ? Real(query_rank) : hidden) * (head_size + Real(rotary_size)) +
               Real(key_value_rank) * (head_size + Real(value_size)) + Real(value_size) * hidden);
}

Parameters OfMlp(const Architecture& model, int64_t width) {
  if (width == 0) return {};
  const double matrices = model.gated ? 3 : 2;
  const double bias = model.feed_forward_bias ? 1 : 0;
  return {.split = (matrices * Real(model.hidden) + bias * (matrices - 1)) * Real(width),
          .whole = bias * Real(model.hidden)};
}

}  // namespace

Parameters OfEmbedding(const Architecture& model) {
  const double positions = model.learned_positions ? Real(model.longest_sequence) : 0;
  return {.split = Real(model.vocabulary) * Real(model.hidden),
          .whole = positions * Real(model.hidden) + Real(model.other_embedding_parameters)};
}

Parameters OfBlock(const Architecture& model, const Block& block) {
  Parameters parameters = OfMlp(model, block.feed_forward);
  parameters.split += Real(block.other_matrices);
  parameters.whole += 2 * Norm(model, model.hidden) + Real(block.other_vectors);
  if (block.attends) AddAttention(model, parameters);
  if (!block.has_experts) return parameters;
  parameters.whole += Real(model.hidden) * Real(model.experts);  // the router
  parameters.expert = Real(model.experts) * OfMlp(model, model.expert_feed_forward).total();
  return parameters;
}

// A block, a projection of two hidden states to one, and three norms.
Parameters OfPrediction(const Architecture& model) {
  Parameters parameters = OfBlock(model, model.blocks.back());
  parameters.split += 2 * Real(model.hidden) * Real(model.hidden);
  parameters.whole += 3 * Norm(model, model.hidden);
  return parameters;
}

Parameters OfHead(const Architecture& model) {
  return {.split = Real(model.classes != 0 ? model.classes : model.vocabulary) * Real(model.hidden),
          .whole = Norm(model, model.hidden) + Real(model.other_head_parameters)};
}

int64_t CountParameters(const Architecture& model) {
  double count = OfEmbedding(model).total() + OfHead(model).total();
  if (model.tied) count -= OfHead(model).split;
  for (const Block& block : model.blocks) count += OfBlock(model, block).total();
  if (model.prediction_layers > 0)
    count += Real(model.prediction_layers) * OfPrediction(model).total();
  return Whole(count);
}

}  // namespace ppc::estimate
