// Parameters whose gradients are summed over one group at one point of the plan.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "gradients/accumulator.h"
#include "groups/groups.h"
#include "groups/handshake.h"

namespace ppc::runtime {

class GradientReduction {
 public:
  GradientReduction(std::string name, RankGroup& group) : name_(std::move(name)), group_(&group) {}

  void Add(Accumulator& accumulator, bool sharded) { members_.push_back({&accumulator, sharded}); }

  // Lays out the buckets, and checks that all members of the group have the same.
  void Prepare(int64_t bucket_bytes, Handshake& handshake);
  void BroadcastParameters();

  void Start();
  // Part of Start: finds which parameters any member of the group has a gradient for.
  void StartFlags();
  void Wait();
  // Tells the accumulators what the flags say. It reads the device's memory.
  void Finish();
  void EndStep();

 private:
  struct Member {
    Accumulator* accumulator;
    bool sharded;
  };

  size_t AddToBucket(Accumulator& accumulator, int64_t bucket_bytes);

  std::string name_;
  RankGroup* group_;
  std::vector<Member> members_;
  std::vector<Accumulator*> reduced_;  // the trainable ones, unless the group is this rank alone
  std::deque<Bucket> buckets_;         // The accumulators point into it.
  std::vector<size_t> shared_buckets_;
  at::Tensor used_;  // a flag for each of `reduced_`
  std::vector<std::unique_ptr<Transfer>> transfers_;
};

}  // namespace ppc::runtime
