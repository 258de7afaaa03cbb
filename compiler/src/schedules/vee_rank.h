// Writes one rank's list on a V placement, where each step takes its chunk's next microbatch.
#pragma once

#include <deque>

#include "schedules/schedules.h"

namespace ppc {

// Chunk 0 is on the way down the ranks, and chunk 1 on the way back. Steps past the last
// microbatch are dropped, so a pattern that needs many microbatches serves fewer too.
class VeeRank {
 public:
  VeeRank(const Shape& shape, int rank)
      : microbatches_(shape.microbatches), stages_{rank, 2 * shape.ranks - 1 - rank} {}

  void Forward(int chunk) { Add({ActionKind::kForward, stages_[chunk], forwards_[chunk]++}); }
  void Backward(int chunk) { Add({ActionKind::kBackward, stages_[chunk], backwards_[chunk]++}); }

  void InputGradient(int chunk) {
    owed_.push_back({ActionKind::kBackwardWeight, stages_[chunk], backwards_[chunk]});
    Add({ActionKind::kBackwardInput, stages_[chunk], backwards_[chunk]++});
  }

  // The oldest one that is owed: of either chunk, or of the one given.
  void WeightGradient(std::optional<int> chunk = std::nullopt) {
    auto oldest = owed_.begin();
    while (chunk && oldest->stage != stages_[*chunk]) ++oldest;
    Add(*oldest);
    owed_.erase(oldest);
  }

  std::vector<Action> Take() { return std::move(list_); }

 private:
  void Add(const Action& action) {
    if (action.microbatch < microbatches_) list_.push_back(action);
  }

  int microbatches_;
  int stages_[2];
  int forwards_[2] = {};
  int backwards_[2] = {};
  std::deque<Action> owed_;
  std::vector<Action> list_;
};

}  // namespace ppc
