#include "estimate/passes.h"

#include <algorithm>

#include "estimate/real.h"

namespace ppc::estimate {
namespace {

using Call = v1::Collective;

// Fitted to measured runs.
constexpr double kKernelUs = 37;               // to fill the device and drain it again
constexpr double kIssueUs = 100;               // what the host takes for a kernel or a collective
constexpr double kFusedAttentionShare = 0.78;  // of the speed of a matrix product
constexpr double kPassesOverScores = 6.2;

// A part of a layer, which is kept or recomputed as a whole.
struct Part {
  double forward = 0;
  double backward_input = 0;
  double backward_weight = 0;
  double held = 0;
  double kernels = 0;  // of the forward
  double flops = 0;    // likewise, on this rank

  Part& operator+=(const Part& other) {
    for (const auto field : {&Part::forward, &Part::backward_input, &Part::backward_weight,
                             &Part::held, &Part::kernels, &Part::flops}) {
      this->*field += other.*field;
    }
    return *this;
  }
  Part operator+(const Part& other) const { return Part(*this) += other; }
};

class Builder {
 public:
  Builder(const Training& training, const Recomputation& recompute)
      : training_(training),
        model_(*training.model),
        method_(training.method),
        recompute_(recompute),
        width_(training.Width()),
        hidden_(Real(model_.hidden)),
        tp_(Real(training.sizes.tp)),
        tokens_(Real(training.sizes.micro) * Real(training.sequence_length) /
                Real(training.sizes.cp)),
        own_tokens_(tokens_ / (method_.sequence_parallel ? tp_ : 1)) {}

  void AddEmbedding() {
    Add(Elementwise(2 * tokens_ * hidden_, 1));
    const double table = Real(model_.vocabulary) * hidden_ / tp_;
    all_.backward_weight += Moving(table * (width_ + 2 * GradientWidth()));
    all_.held += model_.hidden_dropout ? own_tokens_ * hidden_ : 0;
    backward_transient_ = table * width_;
    SumPartialResults();
  }

  void AddBlock(const Block& block) {
    const bool is_mixed = block.attends || block.other_matrices != 0;
    if (is_mixed) AddNorm(/*keeps_input=*/false, /*is_apart=*/static_cast<bool>(model_.latent));
    if (block.attends) AddAttention(block);
    if (block.other_matrices > 0) {
      Add(Product(tokens_, hidden_, Real(block.other_matrices) / hidden_ / tp_));
      const double values = tokens_ * Real(block.other_activations) / tp_;
      Add(Elementwise(2 * values, 4) + Part{.held = values * width_});
    }
    if (is_mixed) SplitOverTensorAxis();
    if (block.feed_forward == 0 && !block.has_experts) return;
    AddNorm(is_mixed, block.has_experts);
    if (block.feed_forward != 0) {
      const Part mlp = Mlp(tokens_, Real(block.feed_forward) / tp_, 1, false);
      Add(mlp,
          block.has_experts ? recompute_.shared_experts || recompute_.experts : recompute_.mlp);
      SplitOverTensorAxis();
    }
    if (block.has_experts) AddExperts();
  }

  void AddProjection() {
    AddNorm(true, false);
    AddNorm(true, false);
    Add(Product(tokens_, 2 * hidden_, hidden_ / tp_));
  }

  // The loss keeps its probabilities in f32. Unfused, it keeps the logits too, and makes two more
  // copies in f32 on its way.
  void AddHead() {
    AddNorm(false, false);
    const double classes = Real(model_.classes != 0 ? model_.classes : model_.vocabulary) / tp_;
    const double logits = tokens_ * classes;
    Add(Product(tokens_, hidden_, classes, 1, /*takes_fp8=*/false));
    Add(Elementwise(logits * (training_.IsFused() ? 2 : 6), 2));
    const double held = logits * (training_.IsFused() ? 4 : 4 + width_);
    all_.held += held;
    unused_by_weights_ += held - logits * width_;
    forward_transient_ = std::max(forward_transient_, logits * (training_.IsFused() ? width_ : 4));
    backward_transient_ =
        std::max({backward_transient_, logits * (training_.IsFused() ? width_ : 8),
                  (classes * hidden_ + logits) * width_ - held});
    GatherInput();
  }

  Passes Finish() {
    // Under sequence parallelism a product's input, and its gradient, are whole for a moment.
    const double around = WeightGradients() + 2 * (tokens_ - own_tokens_) * hidden_ * width_;
    Passes passes{.forward = all_.forward,
                  .backward_input = all_.backward_input,
                  .backward_weight = all_.backward_weight,
                  .held = all_.held,
                  .held_for_weights = all_.held - unused_by_weights_,
                  .forward_transient = forward_transient_ + around + MaskBytes(),
                  .backward_transient = backward_transient_ + around,
                  .flops = 3 * all_.flops};
    AddTensorTraffic();
    // A pass lasts at least as long as the host takes to issue it, and collectives fill the gaps.
    const double issue = kIssueUs * (all_.kernels + CallsIn(v1::Traffic::FORWARD));
    Stretch(passes.forward, issue - passes.forward, v1::Traffic::FORWARD);
    Stretch(passes.backward_input, 1.5 * issue - passes.backward_input - passes.backward_weight,
            v1::Traffic::BACKWARD_INPUT);
    passes.traffic = std::move(traffic_);
    return passes;
  }

 private:
  double InputWidth() const { return method_.fp8 ? 1 : width_; }  // as a product keeps it
  double GradientWidth() const { return method_.f32_gradients ? 4 : width_; }
  double Moving(double bytes) const {
    return 1e6 * bytes / training_.device->MemoryBytesPerSecond();
  }
  double Multiplying(double flops) const { return 1e6 * flops / training_.SustainedFlops(); }

  double MaskBytes() const {
    const double length = Real(training_.sequence_length);
    return method_.dense_mask ? Real(training_.sizes.micro) * length * length : 0;
  }

  // A block's gradients, before they are added to their sums. Megatron keeps that room throughout.
  double WeightGradients() const {
    const Block& block = model_.blocks.back();
    const Parameters parameters = OfBlock(model_, block);
    const double experts = training_.IsFused() ? Real(std::max<int64_t>(1, model_.experts))
                                               : Real(method_.expert_parallel);
    return width_ *
           (parameters.split / tp_ + parameters.expert / experts / Real(training_.ExpertTensor()));
  }

  // `rows` are shared among `matrices` of one shape. The input is counted where it is made.
  Part Product(double rows, double from, double to, double matrices = 1,
               bool takes_fp8 = true) const {
    constexpr double kFp8Gain = 2;  // as in the peaks
    const double flops = 2 * rows * from * to;
    const double weights = matrices * from * to;
    const double time =
        kKernelUs + std::max(Multiplying(flops) / (method_.fp8 && takes_fp8 ? kFp8Gain : 1),
                             Moving((rows * (from + to) + weights) * width_));
    return {time, time, time + Moving(2 * weights * GradientWidth()), 0, 1, flops};
  }

  // Kernels that only read and write this many values, and half as many again in the backward.
  Part Elementwise(double values, double kernels) const {
    const double time = Moving(values * width_) + kernels * kKernelUs;
    return {.forward = time, .backward_input = 1.5 * time, .kernels = kernels};
  }

  void Add(Part part, bool is_recomputed = false) {
    if (is_recomputed) {
      part.backward_input += part.forward;
      forward_transient_ = std::max(forward_transient_, part.held);
      backward_transient_ = std::max(backward_transient_, 2 * part.held);
      part.held = 0;
    }
    all_ += part;
  }

  // With the residual sum that follows its sublayer. Only a norm that is apart from the next
  // product can be recomputed.
  void AddNorm(bool keeps_input, bool is_apart) {
    const double values = own_tokens_ * hidden_;
    Add(Elementwise(3 * values, 1) +
        Part{.held = values * ((keeps_input ? width_ : 0) + (model_.hidden_dropout ? 1 : 0) +
                               (training_.IsFused() || model_.norm_bias ? 0 : 4))});
    Add(Elementwise(2 * values, 1) + Part{.held = values * InputWidth()},
        is_apart && recompute_.norms);
  }

  // By an average query.
  double KeysSeen(const Block& block) const {
    const double length = Real(training_.sequence_length);
    if (training_.KeepsScores()) return length;
    const double window =
        block.attention_window > 0 ? std::min(length, Real(block.attention_window)) : length;
    return model_.causal ? window - window * window / (2 * length) : window;
  }

  void AddAttention(const Block& block) {
    const double heads = Real(model_.heads) / tp_;
    const double key_size = Real(model_.HeadSize()) + Real(model_.latent.rotary_size);
    const double value_size = model_.latent ? Real(model_.latent.value_size) : key_size;
    const double key_heads =
        model_.latent ? heads : std::max(1.0, Real(model_.key_value_heads) / tp_);
    const double queries = heads * key_size;
    const double keys_and_values = key_heads * (key_size + value_size);
    const double projected = tokens_ * (queries + keys_and_values);
    const Part rotation = Elementwise(model_.learned_positions ? 0 : 2 * projected, 2) +
                          Part{.held = projected * width_};
    if (model_.latent) {
      AddLatentProjections(queries, heads * (Real(model_.HeadSize()) + value_size), rotation);
    } else {
      Add(Product(tokens_, hidden_, queries + keys_and_values) + rotation);
      if (model_.query_key_norm) {
        const double normed = tokens_ * (heads + key_heads) * key_size;
        Add(Elementwise(2 * normed, 2) + Part{.held = normed * width_});
      }
    }
    const Part core = AttentionCore(tokens_ * heads * KeysSeen(block), key_size + value_size);
    Add(core, recompute_.attention);
    Add(Product(tokens_, heads * value_size, hidden_) +
        Part{.held = tokens_ * heads * value_size * (width_ + (method_.fp8 ? 1 : 0))});
    // Keys and values go round a ring while attention runs, and their gradients follow them.
    const double ring = Real(training_.sizes.cp) * tokens_ * keys_and_values * width_;
    const double beside = 1 - 1 / Real(training_.sizes.cp);
    if (training_.sizes.cp == 1) return;
    // Each further step of the ring is a kernel, whose result is merged with those so far.
    const double steps = Real(training_.sizes.cp - 1);
    Add(Elementwise(steps * 3 * tokens_ * heads * value_size, 2 * steps));
    Talk(Call::ALL_GATHER, Call::CONTEXT, v1::Traffic::FORWARD, ring, 1, beside * core.forward);
    Talk(Call::ALL_GATHER, Call::CONTEXT, v1::Traffic::BACKWARD_INPUT, ring, 2,
         beside * core.backward_input);
  }

  void AddLatentProjections(double queries, double keys_and_values, const Part& rotation) {
    const LatentAttention& latent = model_.latent;
    const double narrow = Real(latent.query_rank + latent.key_value_rank + latent.rotary_size);
    Add(Product(own_tokens_, hidden_, narrow) + Elementwise(2 * own_tokens_ * narrow, 2) +
        Part{.held = 2 * own_tokens_ * narrow * width_});
    Add(Product(tokens_, latent.query_rank != 0 ? Real(latent.query_rank) : hidden_, queries) +
            Product(tokens_, Real(latent.key_value_rank), keys_and_values) + rotation,
        recompute_.latent_projection);
  }

  // Fused attention works its scores out again in the backward. Unfused, it keeps them, and with
  // dropout a mask and the masked scores too.
  Part AttentionCore(double scores, double values_per_score) {
    const double flops = 2 * scores * values_per_score;
    if (!training_.KeepsScores()) {
      const double time = Multiplying(flops) / kFusedAttentionShare + kKernelUs;
      return {.forward = time, .backward_input = 2.5 * time, .kernels = 1, .flops = flops};
    }
    const double time =
        Multiplying(flops) + Moving(kPassesOverScores * scores * width_) + kKernelUs;
    const double held = scores * ((model_.attention_dropout ? 2 * width_ + 1 : width_) +
                                  (method_.f32_scores ? 4 : 0));
    forward_transient_ = std::max(forward_transient_, scores * width_);
    backward_transient_ = std::max(backward_transient_, scores * width_);
    unused_by_weights_ += recompute_.attention ? 0 : held;
    return {time, 2 * time, 0, held, 1, flops / (model_.causal ? 2 : 1)};
  }

  Part Mlp(double rows, double inner, double matrices, bool recomputes_activation) {
    const double up = (model_.gated ? 2 : 1) * inner;
    const double beside_gate = method_.unfused_gate ? 2 : training_.IsFused() ? 0 : 1;
    const double activated = (1 + (model_.gated ? beside_gate : 0)) * inner;
    Part activation = Elementwise(rows * (up + inner), 1);
    if (recomputes_activation) activation.backward_input += activation.forward;
    backward_transient_ = std::max(backward_transient_, rows * up * width_);
    return Product(rows, hidden_, up, matrices) + activation +
           Product(rows, inner, hidden_, matrices) +
           Part{.held = rows * ((up + (recomputes_activation ? 0 : activated - inner)) * width_ +
                                (recomputes_activation ? 0 : inner) * InputWidth())};
  }

  // Tokens are taken to be spread evenly over the experts.
  void AddExperts() {
    const int64_t tensor = training_.ExpertTensor();
    const double experts = Real(model_.experts);
    const double sent = tokens_ / tp_ * Real(model_.experts_per_token);
    const double rows = sent * Real(tensor);
    Add(Product(own_tokens_, hidden_, experts) + Elementwise(4 * own_tokens_ * experts, 4) +
        Part{.held = 8 * own_tokens_ * experts});
    // Tokens are sorted by rank and by expert, and both are undone.
    const Part sorting = Elementwise(4 * (sent + rows) * hidden_, 4);
    Add(sorting + Part{.held = rows * hidden_ * width_} +
            Mlp(rows, Real(model_.expert_feed_forward) / Real(tensor),
                experts / Real(method_.expert_parallel), recompute_.expert_activation),
        recompute_.experts);
    forward_transient_ = std::max(forward_transient_, 2 * rows * hidden_ * width_);
    backward_transient_ = std::max(backward_transient_, 2 * rows * hidden_ * width_);
    for (const auto when : {v1::Traffic::FORWARD, v1::Traffic::BACKWARD_INPUT}) {
      const int calls = when != v1::Traffic::FORWARD && recompute_.experts ? 4 : 2;
      if (method_.expert_parallel > 1) {
        v1::Traffic& exchange =
            Talk(Call::ALL_TO_ALL, Call::EXPERT, when, sent * hidden_ * width_, calls);
        if (method_.framework != Framework::kPpc) {
          exchange.set_members(method_.expert_parallel);
          exchange.set_stride(tensor);
        }
      }
      if (tensor > 1)
        Talk(Call::ALL_GATHER, Call::TENSOR, when, rows * hidden_ * width_, calls)
            .set_members(tensor);
    }
  }

  // An all-reduce counts as its two halves, a reduce-scatter and an all-gather.
  void GatherInput() { ++gathered_inputs_; }
  void SumPartialResults() { ++summed_results_; }
  void SplitOverTensorAxis() {
    GatherInput();
    SumPartialResults();
  }

  // In the backward, an input's gradient is summed, or the input gathered again, beside a product.
  void AddTensorTraffic() {
    if (training_.sizes.tp == 1) return;
    const double bytes = tokens_ * hidden_ * width_;
    const bool cuts_sequence = method_.sequence_parallel;
    const double overlap =
        method_.overlaps_tensor && cuts_sequence ? 0.5 * all_.backward_weight : 0;
    const int forward = cuts_sequence ? gathered_inputs_ + summed_results_ : 2 * summed_results_;
    const int exposed = cuts_sequence ? forward : gathered_inputs_;
    if (forward > 0)
      Talk(Call::ALL_GATHER, Call::TENSOR, v1::Traffic::FORWARD, bytes, forward, overlap);
    if (exposed > 0)
      Talk(Call::ALL_GATHER, Call::TENSOR, v1::Traffic::BACKWARD_INPUT, bytes, exposed, overlap);
    if (gathered_inputs_ > 0)
      Talk(Call::ALL_GATHER, Call::TENSOR, v1::Traffic::BACKWARD_INPUT, bytes, gathered_inputs_,
           training_.IsFused() ? 0.5 * all_.backward_weight : 0);
  }

  v1::Traffic& Talk(Call::Kind kind, Call::Group group, v1::Traffic::When when, double bytes,
                    int calls, double hidden_us = 0) {
    v1::Traffic& traffic = traffic_.emplace_back();
    traffic.set_kind(kind);
    traffic.set_group(group);
    traffic.set_when(when);
    traffic.set_bytes(Whole(bytes));
    traffic.set_calls(calls);
    traffic.set_hidden_us(hidden_us);
    return traffic;
  }

  double CallsIn(v1::Traffic::When when) const {
    double calls = 0;
    for (const v1::Traffic& each : traffic_) calls += each.when() == when ? each.calls() : 0;
    return calls;
  }

  void Stretch(double& time, double gap, v1::Traffic::When when) {
    if (gap <= 0) return;
    time += gap;
    const double calls = CallsIn(when);
    for (v1::Traffic& each : traffic_) {
      if (each.when() == when) each.set_hidden_us(each.hidden_us() + gap * each.calls() / calls);
    }
  }

  const Training& training_;
  const Architecture& model_;
  const Method& method_;
  Recomputation recompute_;
  double width_;
  double hidden_;
  double tp_;
  double tokens_;      // of a microbatch, on one rank of the context axis
  double own_tokens_;  // those that a rank has between the parts that the tensor axis divides

  Part all_;
  double unused_by_weights_ = 0;
  double forward_transient_ = 0;
  double backward_transient_ = 0;
  int gathered_inputs_ = 0;
  int summed_results_ = 0;
  std::vector<v1::Traffic> traffic_;
};

}  // namespace

Passes PassesOfEmbedding(const Training& training) {
  Builder builder(training, {});
  builder.AddEmbedding();
  return builder.Finish();
}

Passes PassesOfBlock(const Training& training, const Block& block, bool whole) {
  Builder builder(training, whole ? Recomputation() : training.method.recompute);
  builder.AddBlock(block);
  return builder.Finish();
}

Passes PassesOfPrediction(const Training& training) {
  Builder builder(training, training.method.recompute);
  builder.AddProjection();
  builder.AddBlock(training.model->blocks.back());
  builder.AddHead();
  return builder.Finish();
}

Passes PassesOfHead(const Training& training) {
  Builder builder(training, {});
  builder.AddHead();
  return builder.Finish();
}

double StepFlops(const Training& training) {
  // On one rank nothing is worked out twice.
  Training alone = training;
  alone.sizes = {.micro = training.sizes.global_batch()};
  alone.method = {};
  const Architecture& model = *training.model;
  double flops = PassesOfHead(alone).flops;
  for (const Block& block : model.blocks) flops += PassesOfBlock(alone, block, false).flops;
  return flops + Real(model.prediction_layers) * PassesOfPrediction(alone).flops;
}

}  // namespace ppc::estimate
