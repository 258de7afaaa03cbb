#include "frontends/transformer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

// One layer, for one token. Counts are doubles, so that no input can overflow them.
struct Profile {
  double split_parameters = 0;   // divided over the tensor axis
  double whole_parameters = 0;   // on every rank of it
  double expert_parameters = 0;  // divided over the tensor and the expert axis
  double multiplied = 0;         // the parameters that a token is multiplied with
  double attention_flops = 0;
  double split_bytes = 0;  // activations that are divided over the tensor axis
  double whole_bytes = 0;  // and those that only sequence parallelism divides
  double kept_share = 1;   // of the activations, until the weight gradient

  double parameters() const { return split_parameters + whole_parameters + expert_parameters; }
};

double Real(int64_t count) { return static_cast<double>(count); }
uint64_t Bytes(double bytes) { return static_cast<uint64_t>(std::ceil(std::min(bytes, 9e18))); }

class Writer {
 public:
  Writer(const Facts& facts, const Estimate& estimate)
      : facts_(facts),
        shape_(*facts.architecture),
        estimate_(estimate),
        width_(estimate.dtype == v1::F32 ? 4 : 2),
        hidden_(Real(shape_.hidden)),
        norm_(hidden_ * (shape_.norm_bias ? 2 : 1)),
        table_(Real(shape_.vocabulary) * hidden_) {}

  int64_t Write(std::string_view letters, v1::Model& model) const {
    model.clear_data();
    model.clear_layers();
    model.clear_ties();
    for (const char* name : {"tokens", "labels"})
      Declare(*model.add_data(), name, v1::I64, {"b", Tokens(false)}, false);
    double parameters = shape_.tied && estimate_.sizes.pp > 1 ? -table_ : 0;
    for (size_t at = 0, end = 0; at < letters.size(); at = end) {
      end = std::min(letters.size(), letters.find_first_not_of(letters[at], at));
      v1::Layer& layer = *model.add_layers();
      parameters += WriteLayer(letters[at], layer) * static_cast<double>(end - at);
      if (end - at > 1) layer.set_repeat(end - at);
      // Layers are looked up by name, so a second run of one kind needs its own.
      if (letters.find(letters[at]) < at) layer.set_name(fmt::format("{}_{}", layer.name(), at));
    }
    if (shape_.tied) WriteTie(*model.add_ties());
    return static_cast<int64_t>(Bytes(parameters));
  }

 private:
  static void Declare(v1::Tensor& tensor, const char* name, v1::DType dtype,
                      const std::vector<std::string>& shape, bool requires_grad) {
    tensor.set_name(name);
    tensor.set_dtype(dtype);
    for (const std::string& size : shape) tensor.add_shape(size);
    tensor.set_requires_grad(requires_grad);
  }

  std::string Tokens(bool between_layers) const {
    return fmt::format("{}{}{}", estimate_.sequence_length, estimate_.sizes.cp > 1 ? " / cp" : "",
                       between_layers && facts_.sequence_parallel ? " / tp" : "");
  }

  // Megatron puts the sequence first.
  void DeclareHidden(v1::Tensor& tensor, const std::string& rows) const {
    std::vector<std::string> shape = {rows, Tokens(true), std::to_string(shape_.hidden)};
    if (!facts_.stages.empty()) std::swap(shape[0], shape[1]);
    Declare(tensor, "hidden", estimate_.dtype, shape, true);
  }

  // Returns the parameters of one copy.
  double WriteLayer(char letter, v1::Layer& layer) const {
    const Profile profile = letter == 'E'   ? Embedding()
                            : letter == 'L' ? Head()
                            : letter == 'm' ? Prediction()
                            : letter == 't' ? Block()
                                            : Profile();
    layer.set_name(letter == 'E'   ? "embedding"
                   : letter == 'L' ? "head"
                   : letter == 'm' ? "prediction"
                   : letter == 't' ? "block"
                                   : "empty_stage");
    if (letter == 'E') layer.add_reads("tokens");
    if (letter == 'L' || letter == 'm') layer.add_reads("labels");
    if (letter != 'E') DeclareHidden(*layer.add_inputs(), estimate_.rows);
    if (letter == 'L') {
      Declare(*layer.add_outputs(), "loss", v1::F32, {}, true);
    } else {
      DeclareHidden(*layer.add_outputs(), letter == 'E' ? "b" : estimate_.rows);
    }
    layer.set_recompute(letter == 't' && facts_.recompute);
    WriteCost(profile, *layer.mutable_cost());
    return profile.parameters();
  }

  void WriteTie(v1::Tie& tie) const {
    tie.add_layers("embedding");
    tie.add_layers("head");
    const std::string rows = fmt::format(
        fmt::runtime(estimate_.sizes.tp > 1 ? "ceil_div({}, tp)" : "{}"), shape_.vocabulary);
    Declare(*tie.mutable_parameter(), "word_embeddings", estimate_.dtype,
            {rows, std::to_string(shape_.hidden)}, true);
  }

  Profile Embedding() const {
    const int64_t positions = std::max(shape_.longest_sequence, estimate_.sequence_length);
    return {.split_parameters = table_,
            .whole_parameters = shape_.learned_positions ? Real(positions) * hidden_ : 0,
            .whole_bytes = hidden_ * width_};
  }

  // The logits are kept in the training dtype, and in f32 for the loss.
  Profile Head() const {
    const double vocabulary = Real(shape_.vocabulary);
    Profile head{.split_parameters = shape_.tied && estimate_.sizes.pp == 1 ? 0 : table_,
                 .whole_parameters = norm_,
                 .multiplied = table_,
                 .split_bytes = vocabulary * (width_ + 4),
                 .whole_bytes = 2 * hidden_ * width_};
    head.kept_share = (hidden_ + vocabulary) * width_ / (head.split_bytes + head.whole_bytes);
    return head;
  }

  Profile Block() const {
    const double head_size =
        Real(shape_.head_size != 0 ? shape_.head_size : shape_.hidden / shape_.heads);
    const double queries = Real(shape_.heads) * head_size;
    const double projected = queries + 2 * Real(shape_.key_value_heads) * head_size;
    const double matrices = shape_.gated ? 3 : 2;
    const double inner = Real(shape_.feed_forward);
    const double shared = Real(shape_.shared_feed_forward);
    const double active =
        (shape_.experts > 0 ? Real(shape_.experts_per_token) : 1) * inner + shared;
    const double one_expert = matrices * hidden_ * inner +
                              (shape_.feed_forward_bias ? (matrices - 1) * inner + hidden_ : 0);
    const double routers = hidden_ * (Real(shape_.experts) + (shared > 0 ? 1 : 0));
    Profile block;
    block.split_parameters = hidden_ * (projected + queries + matrices * shared) +
                             (shape_.query_key_value_bias ? projected : 0) +
                             (shape_.experts > 0 ? 0 : one_expert);
    block.whole_parameters = 2 * norm_ + routers + (shape_.output_bias ? hidden_ : 0) +
                             (shape_.query_key_norm ? 2 * head_size : 0);
    block.expert_parameters = Real(shape_.experts) * one_expert;
    block.multiplied = hidden_ * (projected + queries + matrices * active) + routers;
    block.attention_flops = 4 * queries * KeysSeen();
    block.split_bytes = (projected + queries + matrices * active) * width_;
    block.whole_bytes = 4 * hidden_ * width_ + 2 * hidden_;  // two norms, and two dropout masks
    return block;
  }

  // A block, a projection of two hidden states to one, and a further pass through the head.
  Profile Prediction() const {
    Profile layer = Block();
    layer.split_parameters += 2 * hidden_ * hidden_;
    layer.whole_parameters += 3 * norm_;
    layer.multiplied += 2 * hidden_ * hidden_ + table_;
    layer.split_bytes += Head().split_bytes;
    return layer;
  }

  // By an average query, under a causal mask.
  double KeysSeen() const {
    const double length = Real(estimate_.sequence_length);
    const double window =
        shape_.attention_window > 0 ? std::min(length, Real(shape_.attention_window)) : length;
    return window - window * window / (2 * length);
  }

  double BytesPerParameter(double replicas) const {
    const TrainingState& state = facts_.state;
    const auto share = [&](int from_stage) {
      return state.sharding >= from_stage ? std::max(1.0, replicas) : 1;
    };
    const double master_copy = width_ < 4 ? 4 : 0;
    const double optimizer =
        state.optimizer_offloaded ? 0 : master_copy + 4.0 * state.optimizer_moments;
    return width_ / share(3) + (state.f32_gradients ? 4 : width_) / share(2) + optimizer / share(1);
  }

  void WriteCost(const Profile& layer, v1::Cost& cost) const {
    const Sizes& sizes = estimate_.sizes;
    const double tp = Real(sizes.tp);
    const double tokens = Real(sizes.micro) * Real(estimate_.sequence_length) / Real(sizes.cp);
    const auto microseconds = [&](double flops) {
      return std::round(flops * tokens / tp / estimate_.flops_per_second * 1e9) / 1e3;
    };
    cost.set_forward_us(microseconds(2 * layer.multiplied + layer.attention_flops));
    cost.set_backward_input_us(microseconds(2 * layer.multiplied + 2 * layer.attention_flops));
    cost.set_backward_weight_us(microseconds(2 * layer.multiplied));
    const double held =
        tokens * (layer.split_bytes / tp + layer.whole_bytes / (facts_.sequence_parallel ? tp : 1));
    cost.set_activation_bytes(Bytes(held));
    cost.set_weight_grad_bytes(Bytes(held * layer.kept_share));
    const double replicas = Real(sizes.dp * sizes.cp);
    const double ep = Real(facts_.state.expert_parallel);
    cost.set_parameter_bytes(
        Bytes((layer.split_parameters / tp + layer.whole_parameters) * BytesPerParameter(replicas) +
              layer.expert_parameters / tp / ep * BytesPerParameter(replicas / ep)));
  }

  const Facts& facts_;
  const Architecture& shape_;
  const Estimate& estimate_;
  double width_;  // of an activation or a weight, in bytes
  double hidden_;
  double norm_;   // the parameters of one
  double table_;  // and of the word embeddings
};

}  // namespace

int64_t WriteTransformer(const Facts& facts, const Estimate& estimate, std::string_view letters,
                         v1::Model& model) {
  return Writer(facts, estimate).Write(letters, model);
}

void CheckArchitecture(const Facts& facts, const Estimate& estimate) {
  const Architecture& model = *facts.architecture;
  const Sizes& sizes = estimate.sizes;
  const auto require = [&](int64_t whole, std::string_view of, int64_t parts, std::string_view by,
                           Code code) {
    if (whole % parts == 0) return;
    Refuse(model.where, fmt::format("{} ({}) must be a multiple of {} ({})", of, whole, by, parts),
           "change one of the two", code);
  };
  if (model.head_size == 0)
    require(model.hidden, "the hidden size", model.heads, "the number of heads", Code::kBadInput);
  require(model.heads, "the number of heads", model.key_value_heads,
          "the number of key-value heads", Code::kBadInput);
  require(model.heads, "the number of heads", sizes.tp, "the tensor axis", Code::kShapeMismatch);
  require(std::max(model.key_value_heads, sizes.tp),
          "the larger of the key-value heads and the tensor axis",
          std::min(model.key_value_heads, sizes.tp), "the smaller", Code::kShapeMismatch);
  // Megatron gives each rank of the context axis two pieces, to balance causal attention.
  const int64_t pieces = sizes.cp > 1 && !facts.stages.empty() ? 2 * sizes.cp : sizes.cp;
  require(estimate.sequence_length, "the sequence length", pieces, "its pieces on the context axis",
          Code::kShapeMismatch);
  if (facts.sequence_parallel)
    require(estimate.sequence_length / sizes.cp, "a rank's sequence length", sizes.tp,
            "the tensor axis", Code::kShapeMismatch);
  require(model.experts, "the number of experts", facts.state.expert_parallel, "the expert axis",
          Code::kShapeMismatch);
  require(sizes.world() / sizes.pp, "the devices of a pipeline rank", facts.state.expert_parallel,
          "the expert axis", Code::kWorldSizeMismatch);
  if (model.learned_positions && model.longest_sequence != 0 &&
      estimate.sequence_length > model.longest_sequence) {
    Refuse(model.where,
           fmt::format("the sequence length is {}, but the model has only {}",
                       estimate.sequence_length, Count(model.longest_sequence, "position")),
           "shorten the sequences", Code::kShapeMismatch);
  }
}

}  // namespace ppc::importer
