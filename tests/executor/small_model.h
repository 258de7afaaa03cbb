// A small language model for tests: embed, first, block (repeated), head and loss.
// Its layers pass on (h, mask, ids), of which the last two go through unchanged.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "ppc/executor/executor.h"

namespace ppc::test {

inline constexpr int64_t kWidth = 8;
inline constexpr int64_t kVocabulary = 11;
inline constexpr int64_t kIgnored = -100;
inline constexpr int kLayerCount = 9;
inline constexpr int64_t kExperts = 4;
inline constexpr int kHead = kLayerCount - 2;

struct Design {
  int pp = 2;
  int dp = 1;
  int tp = 1;
  int cp = 1;
  int ep = 1;  // Above 1, the layer `second` has experts.
  int zero = 0;
  int shard = 0;
  bool has_room = false;     // a memory limit under which stages keep their parameters whole
  bool lists_calls = false;  // of the blocks in the tensor group; their backward can then be split
  std::string schedule = "ONE_F_ONE_B";
  int micro = 3;
  int accumulation = 4;
  int eval_micro = 3;
  Dtype dtype = Dtype::kF32;
  bool tied = false;          // embed and head
  bool frozen_front = false;  // embed and first
  bool recompute = false;     // the repeated blocks
  std::string train_set;      // the fields of these two, as text
  std::string eval_set;
  std::string more;  // further text for the model
  // Changes a layer's code, in the pipeline and in the reference alike.
  std::function<void(int index, Layer&, at::Device)> edit_layer;
  std::function<void(v1::Model&)> edit_model;
  std::function<void(Plan&)> edit_plan;

  int world() const { return pp * dp * tp * cp; }
};

VerifiedPlan PlanFor(const Design& design);
VerifiedPlan PlanForText(const std::string& model);

// The same values in every process.
at::Tensor Random(at::IntArrayRef shape, uint64_t seed);

// Makes layers whose parameters depend only on their index.
class SmallModel {
 public:
  // With `tp` above 1, the blocks hold the part `tp_rank` of their hidden units. Likewise for
  // experts.
  SmallModel(Design design, at::Device device, int tp, int tp_rank, int ep = 1, int ep_rank = 0)
      : design_(std::move(design)),
        device_(device),
        tp_(tp),
        tp_rank_(tp_rank),
        ep_(ep),
        ep_rank_(ep_rank) {}

  Layer Make(int index);
  // This rank's part of a whole parameter of that name, or of its gradient.
  at::Tensor Shard(const std::string& name, const at::Tensor& whole) const;

 private:
  Parameter NewParameter(int index, const std::string& name, at::IntArrayRef shape) const;
  Parameter Table(int index);
  Layer Block(int index) const;
  Layer Experts(int index) const;

  Design design_;
  at::Device device_;
  int tp_;
  int tp_rank_;
  int ep_;
  int ep_rank_;
  at::Tensor tied_table_;
};

// Makes `layer` run `after` on its outputs.
void Then(Layer& layer, std::function<void(const LayerCall&, Tensors& outputs)> after);

// The identity, as a custom autograd function.
at::Tensor Opaque(const at::Tensor& x);

}  // namespace ppc::test
