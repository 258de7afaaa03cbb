#include "schedule/action_index.h"

#include <fmt/format.h>

#include <algorithm>

namespace ppc {

ActionIndex::ActionIndex(const StageLayout& layout, Locator locate, Diagnostics& out)
    : layout_(layout), locate_(std::move(locate)), out_(out) {
  std::array<int32_t, kColumns> nowhere{};
  nowhere.fill(kAbsent);
  indices_.assign(static_cast<size_t>(layout.stage_count()) * layout.microbatches, nowhere);
}

void ActionIndex::ReportMisplaced(int rank, int32_t index, const Action& action) {
  if (out_.Flooded(Code::kBadDataflow)) return;
  const int owner = layout_.rank[action.stage];
  Diagnostic& error =
      out_.Error(Code::kBadDataflow, fmt::format("rank {} has {}", rank, Describe(action)))
          .At(locate_(rank, index))
          .With({{"rank", rank}, {"stage", action.stage}, {"microbatch", action.microbatch}});
  if (owner != rank) {
    error.message += fmt::format(", but that stage is on rank {}", owner);
    error.Help(fmt::format("move it to rank {}, or correct its stage", owner));
  } else if (IsNeedless(action)) {
    error.message += ", but no such message crosses between ranks there";
    error.Help(
        "remove it: stages on one rank hand over directly, and the ends of the pipeline have no "
        "neighbour");
  } else {
    error.message += " twice";
    error.At(locate_(rank, At(action))).Help("remove one of the two");
  }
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

}  // namespace ppc
