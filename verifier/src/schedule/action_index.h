// Where each action of a step stands in its rank's list. The dataflow rules compare these places.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "ppc/schemas/action.h"

namespace ppc {

struct StageLayout {
  std::vector<int> rank;  // by stage
  // By stage: whether it returns a gradient to the one before.
  std::vector<bool> returns_gradient;
  int microbatches = 0;

  int stage_count() const { return static_cast<int>(rank.size()); }
  // Whether this send or receive has another stage, on another rank, to go to or come from.
  bool Needs(const Action& message) const {
    const int other = message.other_stage();
    if (other < 0 || other >= stage_count() || rank[other] == rank[message.stage]) return false;
    return !message.carries_gradient() || returns_gradient[std::max(other, message.stage)];
  }
};

class ActionIndex {
 public:
  static constexpr int32_t kAbsent = -1;
  using Locator = std::function<Location(int rank, int32_t index)>;

  ActionIndex(const StageLayout& layout, Locator locate, Diagnostics& out);

  // Notes that `rank` has `action` at `index`. Reports it, and returns false, if it is a repeat,
  // is on the wrong rank, or is a message that has nowhere to go.
  bool Record(int rank, int32_t index, const Action& action) {
    const bool counted = Column(action.kind) < kColumns;
    if (layout_.rank[action.stage] != rank || IsNeedless(action) ||
        (counted && At(action) != kAbsent)) {
      ReportMisplaced(rank, index, action);
      return false;
    }
    if (counted) indices_[Cell(action)][Column(action.kind)] = index;
    return true;
  }

  int32_t At(const Action& action) const { return indices_[Cell(action)][Column(action.kind)]; }
  // The place of whichever of a whole backward and its half is there.
  int32_t WeightGradientAt(int stage, int microbatch) const;
  int32_t LastGradientAt(int stage) const;

  // The same for both ends of a message, and different for all others. It indexes 2 entries for
  // each stage and microbatch.
  uint32_t Signature(const Action& message) const {
    const Action sender{message.kind, message.is_send() ? message.stage : message.other_stage(),
                        message.microbatch};
    return static_cast<uint32_t>(2 * Cell(sender) + (message.carries_gradient() ? 1 : 0));
  }
  size_t signature_count() const { return 2 * indices_.size(); }

  const StageLayout& layout() const { return layout_; }
  Location Locate(int stage, int32_t index) const { return locate_(layout_.rank[stage], index); }

 private:
  static constexpr int kColumns = static_cast<int>(ActionKind::kReduceGradients) + 1;
  static int Column(ActionKind kind) { return static_cast<int>(kind); }
  bool IsNeedless(const Action& action) const {
    return action.is_message() && !layout_.Needs(action);
  }
  void ReportMisplaced(int rank, int32_t index, const Action& action);
  size_t Cell(const Action& action) const {
    return static_cast<size_t>(action.stage) * layout_.microbatches + action.microbatch;
  }

  const StageLayout& layout_;
  Locator locate_;
  Diagnostics& out_;
  std::vector<std::array<int32_t, kColumns>> indices_;
};

struct DataflowRules {
  bool backward = true;  // a training step
  bool messages = true;  // the lists hold sends and receives
  bool reduction_required = true;
  bool torch_runtime = false;  // adds what PyTorch's runtime demands
};

// Each microbatch is computed once, from inputs that are there, and each reduction comes last.
void CheckDataflow(const ActionIndex& actions, const DataflowRules& rules, const Location& whole,
                   Diagnostics& out);

}  // namespace ppc
