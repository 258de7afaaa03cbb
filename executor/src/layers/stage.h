// The compute of one stage: its layers' forward, and the backward of what they recorded.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "autograd/random_streams.h"
#include "layers/layer_calls.h"
#include "layers/missing_gradients.h"
#include "ppc/executor/layer.h"
#include "ppc/executor/split_backward.h"
#include "ppc/schemas/plan.h"

namespace ppc::runtime {

// One microbatch, as all ranks of its replica agree that it is.
struct AgreedMicrobatch {
  int index = 0;
  int64_t rows = 0;
  int64_t real_rows = 0;
  double weight = 0;
  Symbols symbols;  // with `b`
  Tensors data;     // by index into Job::data; defined where this rank reads it
  // Fields of which a layer gets a contiguous copy, since it might otherwise make several.
  std::vector<int> copied = {};
  bool filler = false;           // see LayerCall
  bool idle_everywhere = false;  // known to be skipped in every replica

  // In training that is also one that weighs nothing: its mean may well be 0 / 0.
  bool IsSkipped(Phase phase) const {
    return !filler && (rows == 0 || (phase == Phase::kTrain && weight == 0));
  }
};

// Hears of each layer's turn in a pass, if the parameters are sharded. Layers count in the stage.
class LayerTurns {
 public:
  virtual ~LayerTurns() = default;
  virtual void Enter(size_t layer) = 0;
  virtual void Leave(size_t layer) = 0;
};

struct StageCall {
  const AgreedMicrobatch& microbatch;
  Phase phase;
  int64_t step;
  LayerCalls& calls;
  LayerTurns* turns;  // null if nothing is sharded
  RandomStreams& streams;
  uint64_t seed;  // of this microbatch
};

// What a forward leaves for the backward.
struct Tape {
  struct Segment {
    Tensors leaves;
    Tensors outputs;  // their history alone; none for a recomputed layer, which has the next
    int64_t input_versions = 0;
  };
  struct SecondHalf {
    PendingWeightGradients weights;
    ListedCalls calls;
  };
  std::vector<Segment> segments;
  std::vector<SecondHalf> second_halves;  // by segment
};

class Stage {
 public:
  struct LocalLayer {
    int index;  // counting repeats
    const LayerSpec* spec;
    Layer code;
  };

  Stage(const Job& job, const v1::Stage& stage, const LayerFactory& make_layer, at::Device device);

  const std::vector<LocalLayer>& layers() const { return layers_; }
  const Tuple& input_types() const { return layers_.front().spec->inputs; }
  const Tuple& output_types() const { return layers_.back().spec->outputs; }
  // "layer `block` (number 3)".
  static std::string Name(const LocalLayer& layer);

  // The results are checked against the plan. An input gets a gradient if it requires one.
  Tensors Forward(const Tensors& inputs, const StageCall& call, Tape& tape);
  // Keeps no graph. `last_inputs`, if given, gets a copy of what the last layer took.
  Tensors Evaluate(Tensors inputs, const StageCall& call, Tensors* last_inputs) const;

  // Takes a gradient for each output and gives one for each input; either may be undefined.
  // With `split`, what can wait stays on the tape. `reach`, if given, is filled in.
  Tensors Backward(Tape& tape, Tensors gradients, const StageCall& call, bool split, Reach* reach);
  static void BackwardWeight(Tape& tape, const StageCall& call);

  // The name of a node that kept a backward from being split, or empty.
  const std::string& opaque_node() const { return opaque_node_; }

 private:
  // Layers that share one autograd graph. A recomputed or sharded layer is always alone.
  struct Segment {
    std::span<const LocalLayer> layers;
    bool recompute;
  };

  Tensors RunLayer(const LocalLayer& layer, Tensors inputs, const StageCall& call,
                   bool replay) const;
  Tensors CallLayer(const LocalLayer& layer, const LayerCall& call,
                    const StageCall& of_stage) const;
  Tensors Differentiate(const Segment& segment, const Tape::Segment& record,
                        const Tensors& gradients, const StageCall& call, Tape::SecondHalf* rest);
  Tensors RunSegment(const Segment& segment, const Tensors& leaves, const StageCall& call,
                     bool replay) const;
  Tensors RunAndForget(const Segment& segment, const StageCall& call, Tape::Segment& tape) const;
  Tensors Replay(const Segment& segment, const StageCall& call, const Tape::Segment& tape) const;
  void CheckOutputs(const LocalLayer& layer, const Tensors& outputs, const Symbols& symbols) const;
  void CheckLeaves(const Segment& segment, const Tensors& leaves, const Tensors& outputs) const;
  void CheckOwesNoCalls(const Segment& skipped) const;
  bool IsLoss(const LocalLayer& layer) const { return layer.index + 1 == job_->copy_count(); }

  const Job* job_;
  at::Device device_;
  bool job_recomputes_;
  int first_with_gradient_ = 0;  // No gradient reaches the model's layers before it.
  std::vector<LocalLayer> layers_;
  std::vector<Segment> segments_;
  bool leaves_checked_ = false;
  std::string opaque_node_;
};

}  // namespace ppc::runtime
