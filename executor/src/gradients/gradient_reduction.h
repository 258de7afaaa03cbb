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
  // `shards`, if given, holds the other shards of the parameters.
  GradientReduction(std::string name, RankGroup& group, RankGroup* shards)
      : name_(std::move(name)), group_(&group), shards_(shards) {}

  void Add(Accumulator& accumulator, bool sharded) { members_.push_back({&accumulator, sharded}); }

  // Lays out the buckets, and checks that all members of the group have the same.
  void Prepare(int64_t bucket_bytes, Handshake& handshake);
  void BroadcastParameters();

  void Start();
  // Part of Start: finds which parameters any member of either group has a gradient for.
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
  RankGroup* shards_;
  std::vector<Member> members_;
  std::vector<Accumulator*>
      reduced_;                 // the trainable ones, unless no other rank has a part in them
  std::deque<Bucket> buckets_;  // The accumulators point into it.
  std::vector<size_t> shared_buckets_;
  at::Tensor used_;  // a flag for each of `reduced_`
  std::vector<std::unique_ptr<Transfer>> transfers_;
};

}  // namespace ppc::runtime
