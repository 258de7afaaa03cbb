// How a stage learns that the next one had no gradient for one of its outputs.
//
// The message is sent all the same, since the other end is waiting for it. On the CPU it holds a
// mark, and the receiver leaves that output out. A GPU's host would have to wait to read a mark. So
// there the message holds zeros, each backward notes what its outputs lead to, and after the step
// the ranks work out which parameters got nothing but those zeros.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ppc/executor/layer.h"

namespace ppc::runtime {

// Both take a contiguous tensor on the CPU.
void MarkAsMissing(const at::Tensor& gradient);
bool IsMarkedAsMissing(const at::Tensor& gradient);

// Tensors, by their implementation's address.
using TensorSet = std::unordered_set<const void*>;

// Which outputs of a stage lead to which of its inputs and parameters, in one microbatch.
class Reach {
 public:
  // A bit for each member of a tuple. Members 64 apart share one.
  using Members = uint64_t;
  static Members Member(size_t index) { return Members{1} << (index % 64); }

  // Call these around the backward of each of the stage's segments, from the last to the first.
  void BeforeSegment(const Tensors& outputs, const Tensors& gradients);
  void AfterSegment(const Tensors& inputs, const Tensors& gradients);
  void NoteArrivals(const at::Tensor& parameter, int count);

  // For each input of the stage, or none if it had no gradient at all.
  const std::vector<Members>& inputs() const { return inputs_; }
  // The outputs that the backward started from.
  Members roots() const { return roots_; }
  void AddParameters(Members outputs, TensorSet& reached) const;

 private:
  Members Of(const void* leaf) const;

  Members roots_ = 0;
  std::vector<Members> inputs_;  // of the segment that ran last
  std::unordered_map<const void*, Members> leaves_;
  Members opaque_ = 0;  // those that lead to a node which may run a backward pass of its own
  std::unordered_map<const void*, int> arrivals_;
};

using Reaches = std::map<int, std::vector<Reach>>;  // by stage and microbatch

// Reach::inputs by stage, microbatch and input, with zeros for the stages of other ranks.
at::Tensor TableOfInputs(const Reaches& own, const Job& job, int stages);

struct Reached {
  struct Output {
    int stage;
    int index;
  };
  TensorSet parameters;
  std::optional<Output> ran_on_zeros;  // some output of this rank's that had no real gradient
};

// What the loss leads to. `table` is the sum of the pipeline's tables.
Reached FollowLoss(const Reaches& own, const at::Tensor& table);

}  // namespace ppc::runtime
