#include "schedule/action_index.h"

#include <fmt/format.h>

#include <algorithm>

namespace ppc {

bool StageLayout::Needs(const Action& message) const {
  const int other = message.other_stage();
  if (other < 0 || other >= stage_count() || rank[other] == rank[message.stage]) return false;
  return !message.carries_gradient() || returns_gradient[std::max(other, message.stage)];
}

ActionIndex::ActionIndex(const StageLayout& layout, Locator locate, Diagnostics& out)
    : layout_(layout), locate_(std::move(locate)), out_(out) {
  std::array<int32_t, kColumns> nowhere{};
  nowhere.fill(kAbsent);
  indices_.assign(static_cast<size_t>(layout.stage_count()) * layout.microbatches, nowhere);
}

bool ActionIndex::Record(int rank, int32_t index, const Action& action) {
  const int owner = layout_.rank[action.stage];
  const bool needless = action.is_message() && !layout_.Needs(action);
  const bool counted = Column(action.kind) < kColumns;
  if (owner == rank && !needless && (!counted || At(action) == kAbsent)) {
    if (counted) indices_[Cell(action)][Column(action.kind)] = index;
    return true;
  }
  if (out_.Flooded(Code::kBadDataflow)) return false;
  Diagnostic& error =
      out_.Error(Code::kBadDataflow, fmt::format("rank {} has {}", rank, Describe(action)))
          .At(locate_(rank, index))
          .With({{"rank", rank}, {"stage", action.stage}, {"microbatch", action.microbatch}});
  if (owner != rank) {
    error.message += fmt::format(", but that stage is on rank {}", owner);
    error.Help(fmt::format("move it to rank {}, or correct its stage", owner));
  } else if (needless) {
    error.message += ", but no such message crosses between ranks there";
    error.Help(
        "remove it: stages on one rank hand over directly, and the ends of the pipeline have no "
        "neighbour");
  } else {
    error.message += " twice";
    error.At(locate_(rank, At(action))).Help("remove one of the two");
  }
  return false;
}

int32_t ActionIndex::WeightGradientAt(int stage, int microbatch) const {
  return std::max(At({ActionKind::kBackward, stage, microbatch}),
                  At({ActionKind::kBackwardWeight, stage, microbatch}));
}

int32_t ActionIndex::LastGradientAt(int stage) const {
  int32_t last = kAbsent;
  for (int microbatch = 0; microbatch < layout_.microbatches; ++microbatch) {
    last = std::max(last, WeightGradientAt(stage, microbatch));
  }
  return last;
}

uint32_t ActionIndex::Signature(const Action& message) const {
  const Action sender{message.kind, message.is_send() ? message.stage : message.other_stage(),
                      message.microbatch};
  return static_cast<uint32_t>(2 * Cell(sender) + (message.carries_gradient() ? 1 : 0));
}

}  // namespace ppc
