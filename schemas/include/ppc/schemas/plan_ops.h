// A plan's operations as actions, and in words.
#pragma once

#include <optional>
#include <string>

#include "ppc/schemas/action.h"
#include "ppc/v1/plan.pb.h"

namespace ppc {

// For compute, SEND, RECV and REDUCE_GRADIENTS; nothing for the other kinds.
inline std::optional<Action> ActionOf(const v1::Op& op) {
  const bool gradient = op.direction() == v1::Op::GRADIENT;
  const auto as = [&](ActionKind kind) {
    return Action{kind, static_cast<int32_t>(op.stage()), static_cast<int32_t>(op.microbatch())};
  };
  switch (op.kind()) {
    case v1::Op::FORWARD:
      return as(ActionKind::kForward);
    case v1::Op::BACKWARD:
      return as(ActionKind::kBackward);
    case v1::Op::BACKWARD_INPUT:
      return as(ActionKind::kBackwardInput);
    case v1::Op::BACKWARD_WEIGHT:
      return as(ActionKind::kBackwardWeight);
    case v1::Op::SEND:
      return as(gradient ? ActionKind::kSendGradient : ActionKind::kSendActivation);
    case v1::Op::RECV:
      return as(gradient ? ActionKind::kRecvGradient : ActionKind::kRecvActivation);
    case v1::Op::REDUCE_GRADIENTS:
      return as(ActionKind::kReduceGradients);
    default:
      return std::nullopt;
  }
}

// The send that a WAIT ends.
inline Action SendEndedBy(const v1::Op& wait) {
  return {wait.direction() == v1::Op::GRADIENT ? ActionKind::kSendGradient
                                               : ActionKind::kSendActivation,
          static_cast<int32_t>(wait.stage()), static_cast<int32_t>(wait.microbatch())};
}

// Such as "the forward of stage 2, microbatch 0", or "the loss reduction".
std::string Describe(const v1::Op& op, const v1::Model& model);

}  // namespace ppc
