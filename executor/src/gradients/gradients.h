// This rank's parameters, and the way of their gradients from autograd to the trainer.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "autograd/random_streams.h"
#include "gradients/accumulator.h"
#include "gradients/gradient_reduction.h"
#include "gradients/stage_shards.h"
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
  // That of its experts, if there are any, comes second.
  std::deque<GradientReduction>& of_stage(int stage) { return stages_.at(stage); }
  GradientReduction& of_tie(int tie) { return ties_.at(tie); }
  // Null if nothing is sharded.
  StageShards* shards(int stage);

  // At start-up, before and after the ranks connect.
  void Prepare(int64_t bucket_bytes, Handshake& handshake);
  void StartFromFirstCopy(bool broadcast);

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
  // Also after an evaluation step. Without a commit, it leaves each .grad as it was.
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
    std::unique_ptr<Accumulator> accumulator;  // of the shard, if it has one
    ShardSet* set;

    const at::Tensor& updated() const { return accumulator->parameter(); }
  };

  const Entry& Add(const Job& job, int stage, const Stage::LocalLayer& layer,
                   const Parameter& parameter, const Groups& groups);
  ShardSet* SetFor(const Job& job, const Stage::LocalLayer& layer, const Parameter& parameter,
                   RankGroup* group);
  void CheckTiesAreMarked(const Job& job, const Stage::LocalLayer& layer) const;

  Position position_;
  at::Device device_;
  std::vector<Entry> entries_;
  std::map<const void*, size_t> entry_of_;  // by tensor
  std::map<std::string, ShardSet> sets_;    // by name
  std::map<int, StageShards> shards_;
  std::map<int, std::deque<GradientReduction>> stages_;
  std::map<int, GradientReduction> ties_;
  std::map<int, std::set<size_t>> of_stage_;  // entries, with its tied parameters
};

}  // namespace ppc::runtime
