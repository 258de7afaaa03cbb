// This rank's parameters, and the way of their gradients from autograd to the trainer.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "autograd/random_streams.h"
#include "gradients/accumulator.h"
#include "gradients/gradient_reduction.h"
#include "groups/groups.h"
#include "layers/missing_gradients.h"
#include "layers/stage.h"
#include "ppc/executor/layer.h"

namespace ppc::runtime {

class Gradients {
 public:
  Gradients(const Job& job, const std::map<int, Stage>& stages, const Groups& groups, int rank,
            at::Device device);

  Tensors parameters() const;
  // In an order that is the same on all ranks.
  std::vector<GradientReduction*> reductions();
  GradientReduction& of_stage(int stage) { return stages_.at(stage); }
  GradientReduction& of_tie(int tie) { return ties_.at(tie); }

  void BeginStep();
  void BeforeBackward(int stage);
  void NoteArrivals(int stage, Reach& reach);
  bool HasHooks() const;
  // After the last backward.
  void Collect();
  // Takes back the gradients of the other parameters, which were only zeros that stood for none.
  void KeepOnly(const TensorSet& reached);
  // It reads the device's memory.
  bool HasNan() const;
  // After the reductions: makes each .grad this step's gradient alone. `key` is for the hooks'
  // random numbers, and must be the same on all ranks.
  void Publish(RandomStreams& streams, uint64_t key);
  // Adds that to the earlier .grad.
  void Commit(RandomStreams& streams, uint64_t key);
  // Without a commit, it leaves each .grad as it was.
  void EndStep();

  // {this rank's share of the squared norm, whether anything here is not finite}, as doubles.
  at::Tensor NormTerms() const;
  void Scale(double factor);

 private:
  struct Entry {
    Parameter parameter;
    std::string owner;  // for messages
    int stage;
    bool trainable;
    bool counts_in_norm;
    int64_t name;  // the same for all copies of the parameter, whatever the split
    std::unique_ptr<Accumulator> accumulator;
  };

  void Add(const Job& job, int stage, const Stage::LocalLayer& layer, const Parameter& parameter,
           const Groups& groups);
  void CheckTiesAreMarked(const Job& job, const Stage::LocalLayer& layer) const;

  Position position_;
  at::Device device_;
  std::vector<Entry> entries_;
  std::map<const void*, size_t> entry_of_;  // by tensor
  std::map<int, GradientReduction> stages_;
  std::map<int, GradientReduction> ties_;
  std::map<int, std::vector<Accumulator*>> of_stage_;  // with its tied parameters
};

}  // namespace ppc::runtime
