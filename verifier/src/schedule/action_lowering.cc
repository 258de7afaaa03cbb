#include "schedule/action_lowering.h"

#include <numeric>

namespace ppc {

std::optional<Action> ReceiveFeeding(const Action& compute, const StageLayout& layout) {
  if (compute.kind == ActionKind::kBackwardWeight) return std::nullopt;
  const Action recv{compute.kind == ActionKind::kForward ? ActionKind::kRecvActivation
                                                         : ActionKind::kRecvGradient,
                    compute.stage, compute.microbatch};
  return layout.Needs(recv) ? std::optional(recv) : std::nullopt;
}

ActionLowering::ActionLowering(const ActionIndex& actions, int ranks, Program& program)
    : actions_(actions),
      program_(program),
      sends_(actions.signature_count(), kNoItem),
      recvs_(sends_) {
  std::vector<int>& everyone = program.communicators.emplace_back(ranks);
  std::iota(everyone.begin(), everyone.end(), 0);
}

void ActionLowering::Add(const Action& action, int peer, uint32_t source) {
  if (action.is_message()) {
    const uint32_t signature = actions_.Signature(action);
    (action.is_send() ? sends_ : recvs_)[signature] =
        program_.Add({.kind = action.is_send() ? Item::Kind::kSend : Item::Kind::kRecv,
                      .target = static_cast<uint32_t>(peer),
                      .signature = signature,
                      .source = source});
  } else if (action.is_compute()) {
    if (const auto recv = ReceiveFeeding(action, actions_.layout())) {
      WaitFor(recvs_[actions_.Signature(*recv)], source);
    }
    program_.Add({.kind = Item::Kind::kCompute, .source = source});
  }
}

void ActionLowering::WaitForSend(const Action& send, uint32_t source) {
  WaitFor(sends_[actions_.Signature(send)], source);
}

void ActionLowering::WaitFor(ItemId post, uint32_t source) {
  if (post != kNoItem) program_.Add({.kind = Item::Kind::kWait, .target = post, .source = source});
}

}  // namespace ppc
