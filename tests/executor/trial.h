// One rank's executor on the small model, beside the whole model in plain LibTorch.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "ranks.h"
#include "small_model.h"

namespace ppc::test {

// The microbatches of one call, for each replica.
using Batches = std::vector<std::vector<Microbatch>>;

Microbatch RandomMicrobatch(int64_t rows, int64_t length, uint64_t seed);
// `rows[replica][microbatch]` rows of five tokens.
Batches RandomBatches(const std::vector<std::vector<int64_t>>& rows, uint64_t seed = 1);
Batches FullBatches(const Design& design, uint64_t seed = 1);
// All their real tokens, as one row.
Microbatch Joined(const Batches& batches);

class Trial {
 public:
  Trial(const Rank& rank, const Design& design, const VerifiedPlan& plan);

  Executor& executor() { return *executor_; }
  void Close() { executor_.reset(); }
  int rank() const { return rank_; }
  at::Device device() const { return device_; }
  bool Holds(int layer) const { return layers_.contains(layer); }

  // This replica's microbatches, with only what this rank's layers read.
  std::vector<Microbatch> Share(const Batches& batches) const;
  StepResult Train(const Batches& batches, const StepOptions& options = {});

  // The outputs of the first `layers` layers in one process.
  Tensors Reference(const Microbatch& microbatch, int layers = kLayerCount, int index = 0) const;
  // Adds the gradient of the whole batch to the reference's, and returns the loss.
  double ReferenceStep(const Batches& batches, double scale = 1);
  // The same a microbatch at a time, for layers that treat them differently.
  double ReferenceStepByMicrobatch(const Batches& batches);
  Tensors ReferenceParameters() const;

  void ExpectReferenceGradients(double tolerance = 1e-5) const;
  // A step in both, with the same loss and gradients.
  void ExpectStepMatches(const Batches& batches, double tolerance = 1e-5);
  void ExpectStepMatchesByMicrobatch(const Batches& batches);
  // Updates both with AdamW, clears their gradients, and compares their parameters.
  void ExpectUpdateMatches(double tolerance);

 private:
  // Calls `check` with what the optimizer updates for each parameter, and the reference's.
  void ForEachPair(
      const std::function<void(const at::Tensor& own, const at::Tensor& whole,
                               const std::function<at::Tensor(const at::Tensor&)>& part_of,
                               const std::string& name)>& check) const;

  std::map<const void*, std::pair<at::Tensor, at::Tensor>> moments_;
  int updates_ = 0;
  int rank_;
  at::Device device_;
  SmallModel model_;
  std::map<int, Layer> layers_;
  std::vector<Layer> reference_;
  std::optional<Executor> executor_;
};

// Compiles the design, and runs `body` on each of its ranks.
void OnAllRanks(const Design& design, const std::function<void(Trial&)>& body,
                const std::function<void(ExecutorOptions&)>& configure = nullptr);

}  // namespace ppc::test
