// The search's compact view of a pipeline.
//
// A *task* is one stage's forward, input gradient or weight gradient. Microbatches are alike, so
// nothing is lost by having each task take them in order; a rank's list is then just a sequence of
// tasks. The forwards and input gradients form one chain, in which each task feeds the next.
#pragma once

#include <cstdint>
#include <vector>

#include "simulate/pipeline.h"

namespace ppc {

using TaskLists = std::vector<std::vector<int32_t>>;  // by rank

struct Task {
  Action action;  // on microbatch 0
  int rank = 0;
  int64_t duration = 0;
  int64_t delay = 0;   // of its input from the task before it in the chain
  int64_t change = 0;  // in the rank's activations
  int64_t rise = 0;
  int64_t earliest = 0;  // its start in an empty pipeline
};

class Chain {
 public:
  explicit Chain(const Pipeline& pipeline);

  int Forward(int stage) const { return stage; }
  int InputGradient(int stage) const { return 2 * stages - 1 - stage; }
  int WeightGradient(int stage) const { return 2 * stages + stage; }
  int length() const { return 2 * stages; }  // tasks from here on are weight gradients
  int64_t operations() const { return int64_t{3} * stages * microbatches; }

  // From the start of a stage's forward to the end of its input gradient, in an empty pipeline.
  int64_t Lifespan(int stage) const;

  // Whole backwards become their two halves.
  TaskLists FromOrder(const ActionLists& order) const;
  ActionLists ToOrder(const TaskLists& lists) const;

  int ranks;
  int stages;
  int microbatches;
  std::vector<Task> tasks;
  std::vector<std::vector<int>> stages_of;  // by rank, in order
  int64_t period = 0;                       // the busiest rank's time for one microbatch
};

// SplitMix64: the standard distributions differ between libraries, and plans must not.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t Next() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
  }
  // Both ends included.
  int Between(int low, int high) { return low + static_cast<int>(Next() % (high - low + 1)); }
  bool Flip() { return (Next() & 1) != 0; }

 private:
  uint64_t state_;
};

// The activation bytes that each rank may hold.
using Limits = std::vector<int64_t>;
inline constexpr int64_t kNoLimit = int64_t{1} << 62;

struct Candidate {
  TaskLists lists;
  int64_t step_time = INT64_MAX;
};

}  // namespace ppc
