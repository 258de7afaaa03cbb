#include "estimate/transformer.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "estimate/passes.h"
#include "estimate/real.h"
#include "estimate/state.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"

namespace ppc::estimate {
namespace {

// To the nanosecond, which is all that the simulator keeps.
double Rounded(double microseconds) {
  return std::round(std::min(microseconds, limits::kMicroseconds) * 1e3) / 1e3;
}

void Declare(v1::Tensor& tensor, const char* name, v1::DType dtype,
             const std::vector<std::string>& shape, bool requires_grad) {
  tensor.set_name(name);
  tensor.set_dtype(dtype);
  for (const std::string& size : shape) tensor.add_shape(size);
  tensor.set_requires_grad(requires_grad);
}

class Writer {
 public:
  Writer(const Training& training, const std::string& rows)
      : training_(training),
        shape_(*training.model),
        rows_(rows),
        // Other frameworks than ppc treat a table that one rank uses twice as any other weight.
        has_tie_(shape_.tied &&
                 (training.sizes.pp > 1 || training.method.framework == Framework::kPpc)) {}

  void Write(std::span<const LayerChoice> layers, v1::Model& model) const {
    model.clear_data();
    model.clear_layers();
    model.clear_ties();
    for (const char* name : {"tokens", "labels"})
      Declare(*model.add_data(), name, v1::I64, {"b", Tokens(false)}, false);
    std::map<LayerChoice, v1::Layer> kinds;
    std::set<std::string> names;
    for (size_t at = 0, end = 0; at < layers.size(); at = end) {
      while (end < layers.size() && layers[end] == layers[at]) ++end;
      const auto [kind, is_new] = kinds.try_emplace(layers[at]);
      if (is_new) WriteLayer(layers[at], kind->second);
      v1::Layer& layer = *model.add_layers() = kind->second;
      if (end - at > 1) layer.set_repeat(end - at);
      // Layers are looked up by name, so a second run of one kind needs its own.
      if (!names.insert(layer.name()).second)
        layer.set_name(fmt::format("{}_{}", layer.name(), at));
    }
    if (has_tie_) WriteTie(model);
    v1::Estimate& estimate = *model.mutable_estimate();
    estimate.set_device(std::string(training_.device->name));
    estimate.set_scatters_messages(training_.method.framework != Framework::kPpc &&
                                   training_.sizes.tp > 1 && !training_.method.sequence_parallel);
  }

 private:
  std::string Tokens(bool between_layers) const {
    return fmt::format("{}{}{}", training_.sequence_length, training_.sizes.cp > 1 ? " / cp" : "",
                       between_layers && training_.method.sequence_parallel ? " / tp" : "");
  }

  // Megatron puts the sequence first.
  void DeclareHidden(v1::Tensor& tensor, const std::string& rows) const {
    std::vector<std::string> shape = {rows, Tokens(true), std::to_string(shape_.hidden)};
    if (training_.method.framework == Framework::kMegatron) std::swap(shape[0], shape[1]);
    Declare(tensor, "hidden", training_.dtype, shape, true);
  }

  void WriteLayer(const LayerChoice& choice, v1::Layer& layer) const {
    const char letter = choice.letter;
    if (letter == 'E') layer.add_reads("tokens");
    if (letter == 'L' || letter == 'm') layer.add_reads("labels");
    if (letter != 'E') DeclareHidden(*layer.add_inputs(), rows_);
    if (letter == 'L') {
      Declare(*layer.add_outputs(), "loss", v1::F32, {}, true);
    } else {
      DeclareHidden(*layer.add_outputs(), letter == 'E' ? "b" : rows_);
    }
    layer.set_recompute(choice.recompute);
    const auto write = [&](const char* name, const Passes& passes, const Parameters& parameters) {
      layer.set_name(name);
      WriteCost(passes, parameters, layer);
    };
    if (letter == 'E') return write("embedding", PassesOfEmbedding(training_), OfEmbedding(shape_));
    if (letter == 'm') {
      // Its stage looks up tokens too, in a copy of the table unless the head has one.
      Parameters prediction = OfPrediction(shape_);
      if (training_.sizes.pp > 1 && !shape_.tied)
        prediction.split += OfEmbedding(shape_).split / Real(shape_.prediction_layers);
      return write("prediction", PassesOfPrediction(training_), prediction);
    }
    if (letter == '-') return write("empty_stage", {}, {});
    if (letter == 't') {
      return write("block", PassesOfBlock(training_, choice.block, choice.recompute),
                   OfBlock(shape_, choice.block));
    }
    Parameters head = OfHead(shape_);
    if (shape_.tied && !has_tie_) head.split = 0;
    write("head", PassesOfHead(training_), head);
  }

  void WriteCost(const Passes& passes, const Parameters& parameters, v1::Layer& layer) const {
    v1::Cost& cost = *layer.mutable_cost();
    cost.set_forward_us(Rounded(passes.forward));
    cost.set_backward_input_us(Rounded(passes.backward_input));
    cost.set_backward_weight_us(Rounded(passes.backward_weight));
    cost.set_activation_bytes(Whole(passes.held));
    cost.set_weight_grad_bytes(Whole(passes.held_for_weights));
    cost.mutable_traffic()->Assign(passes.traffic.begin(), passes.traffic.end());
    v1::Memory& memory = *cost.mutable_memory();
    memory.mutable_forward()->set_bytes(Whole(passes.forward_transient));
    memory.mutable_backward()->set_bytes(Whole(passes.backward_transient));
    memory.add_outputs()->set_needed(v1::Memory::FORWARD);
    WriteState(training_, parameters, layer.recompute(), cost);
    // What the first half of a split backward leaves takes the place of what it frees.
    *memory.mutable_backward_input() = memory.backward();
    cost.set_optimizer_us(Rounded(cost.optimizer_us()));
    for (v1::Traffic& each : *cost.mutable_traffic()) each.set_hidden_us(Rounded(each.hidden_us()));
  }

  void WriteTie(v1::Model& model) const {
    v1::Tie& tie = *model.add_ties();
    tie.add_layers("embedding");
    tie.add_layers("head");
    const int64_t tp = training_.sizes.tp;
    Declare(*tie.mutable_parameter(), "word_embeddings", training_.dtype,
            {fmt::format(fmt::runtime(tp > 1 ? "{} / tp" : "{}"), shape_.vocabulary),
             std::to_string(shape_.hidden)},
            true);
    const double table = Real(shape_.vocabulary / tp) * Real(shape_.hidden);
    v1::Cost cost;
    WriteState(training_, {.whole = table}, false, cost);
    if (cost.has_state()) *tie.mutable_state() = cost.state();
    // A table that crosses ranks is whole on both, with its gradient, whatever else is sharded.
    const uint64_t bytes =
        std::max<uint64_t>(cost.parameter_bytes(), Whole(2 * table * training_.Width()));
    tie.set_parameter_bytes(bytes);
    for (const int index : {0, model.layers_size() - 1}) {
      v1::Cost& own = *model.mutable_layers(index)->mutable_cost();
      own.set_parameter_bytes(std::max(own.parameter_bytes(), bytes));
    }
  }

  const Training& training_;
  const Architecture& shape_;
  const std::string& rows_;
  bool has_tie_;
};

}  // namespace

std::string AllLetters(const Architecture& model) {
  return "E" + std::string(model.layers(), 't') + std::string(model.prediction_layers, 'm') + "L";
}

std::vector<LayerChoice> ChooseLayers(const Architecture& model,
                                      std::span<const std::string> stages, int64_t recomputed) {
  std::vector<LayerChoice> layers;
  auto block = model.blocks.begin();
  for (const std::string& stage : stages) {
    if (stage.empty()) layers.push_back({'-'});
    int64_t left = recomputed;
    for (const char letter : stage)
      layers.push_back(letter == 't' ? LayerChoice{'t', *block++, left-- > 0}
                                     : LayerChoice{letter});
  }
  return layers;
}

void WriteTransformer(const Training& training, std::span<const LayerChoice> layers,
                      v1::Model& model, const std::string& rows) {
  Writer(training, rows).Write(layers, model);
}

std::optional<Misfit> FindMisfit(const Training& training) {
  const Architecture& model = *training.model;
  const Method& method = training.method;
  const Sizes& sizes = training.sizes;
  std::optional<Misfit> first;
  const auto require = [&](int64_t whole, std::string_view of, int64_t parts, std::string_view by,
                           Code code = Code::kShapeMismatch) {
    if (first || whole % parts == 0) return;
    first = {code, fmt::format("{} ({}) must be a multiple of {} ({})", of, whole, by, parts),
             "change one of the two"};
  };
  if (model.head_size == 0)
    require(model.hidden, "the hidden size", model.heads, "the number of heads", Code::kBadInput);
  require(model.heads, "the number of heads", model.key_value_heads,
          "the number of key-value heads", Code::kBadInput);
  require(model.heads, "the number of heads", sizes.tp, "the tensor axis");
  require(std::max(model.key_value_heads, sizes.tp),
          "the larger of the key-value heads and the tensor axis",
          std::min(model.key_value_heads, sizes.tp), "the smaller");
  // Megatron gives each rank of the context axis two pieces, to balance causal attention.
  const bool halves = sizes.cp > 1 && method.framework == Framework::kMegatron;
  require(training.sequence_length, "the sequence length", halves ? 2 * sizes.cp : sizes.cp,
          "its pieces on the context axis");
  if (method.sequence_parallel)
    require(training.sequence_length / sizes.cp, "a rank's sequence length", sizes.tp,
            "the tensor axis");
  require(model.experts, "the number of experts", method.expert_parallel, "the expert axis");
  if (model.experts > 0 || method.expert_parallel > 1) {
    require(sizes.world() / sizes.pp, "the devices of a pipeline rank",
            method.expert_parallel * training.ExpertTensor(),
            "the expert axis times the experts' tensor axis", Code::kWorldSizeMismatch);
  }
  if (!first && model.learned_positions && training.sequence_length > model.longest_sequence) {
    first = {Code::kShapeMismatch,
             fmt::format("the sequence length is {}, but the model has only {}",
                         training.sequence_length, Count(model.longest_sequence, "position")),
             "shorten the sequences"};
  }
  return first;
}

}  // namespace ppc::estimate
