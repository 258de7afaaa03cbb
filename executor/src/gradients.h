// This rank's parameters, and the way of their gradients from autograd to the trainer.
//
// During a step each .grad holds that step's gradient alone, and the earlier one is set aside. So
// only the new part is reduced, and a step that fails can leave everything as it was.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "groups.h"
#include "handshake.h"
#include "ppc/executor/layer.h"
#include "stage.h"

namespace ppc::runtime {

// Parameters whose gradients are summed over one group at one point of the plan.
class GradientReduction {
 public:
  GradientReduction(std::string name, RankGroup& group) : name_(std::move(name)), group_(&group) {}

  void Add(const Parameter& parameter) { parameters_.push_back(parameter); }
  const std::vector<Parameter>& parameters() const { return parameters_; }

  // Lays out the buckets, and checks that all members of the group have the same.
  void Prepare(int64_t bucket_bytes, Handshake& handshake);
  void BroadcastParameters();

  void Start();
  void Wait();
  // Writes the sums into .grad. It reads the device's memory.
  void Finish();
  void Cancel() { transfers_.clear(); }

 private:
  // A bucket of one parameter reduces its gradient in place. Others are packed into `buffer`.
  struct Bucket {
    Tensors parameters;
    int64_t elements = 0;
    at::Tensor buffer;
  };

  size_t Place(const at::Tensor& parameter, int64_t bucket_bytes);
  static void Pack(Bucket& bucket);

  std::string name_;
  RankGroup* group_;
  std::vector<Parameter> parameters_;
  std::vector<Bucket> buckets_;
  at::Tensor used_;  // for each trainable parameter, whether any member has a gradient
  std::vector<std::unique_ptr<Transfer>> transfers_;
};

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
  // Autograd may adopt another tensor's memory as a first .grad, and later add to it in place. This
  // copies such a gradient if something else still uses that memory, or it lies in `arena`.
  void TakeOwnership(int stage, const at::Tensor& arena);
  void CommitStep();
  void RollBackStep();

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
    at::Tensor earlier;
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
  std::map<int, Tensors> trainable_;  // by stage, with its tied parameters
  std::map<int, Tensors> without_gradient_;
  bool in_step_ = false;
};

}  // namespace ppc::runtime
