// A plan in memory. plan.proto describes its parts. An operation is a small struct here, and not a
// message, since a plan may have millions.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ppc/schemas/action.h"
#include "ppc/schemas/job.h"
#include "ppc/v1/plan.pb.h"

namespace ppc {

// A number in a file that is too large for its field here becomes the largest, which is never
// valid.
struct Op {
  // These two are numbered as in v1::Op.
  enum Kind : uint8_t {
    kUnset,
    kForward,
    kBackward,
    kBackwardInput,
    kBackwardWeight,
    kSend,
    kRecv,
    kWait,
    kCollective = v1::Op::COLLECTIVE,
    kCollectiveWait,
    kRelease,
  };
  enum Direction : uint8_t { kActivation, kGradient };

  Kind kind = kUnset;
  Direction direction = kActivation;
  uint16_t stage = 0;
  uint16_t peer = 0;
  uint16_t index = 0;
  uint32_t microbatch = 0;
  uint32_t type = 0;
  uint32_t slot = 0;

  bool is_compute() const { return kind >= kForward && kind <= kBackwardWeight; }
  bool ends_backward() const { return kind == kBackward || kind == kBackwardWeight; }
  bool is_collective() const { return kind == kCollective || kind == kCollectiveWait; }
  bool is_message() const { return kind == kSend || kind == kRecv; }
  bool operator==(const Op&) const = default;
};

struct RankProgram {
  std::vector<uint64_t> slot_bytes;
  std::vector<Op> ops;
};

enum class Role { kTrain, kNorm, kEval, kEvalEnd };
inline constexpr Role kRoles[] = {Role::kTrain, Role::kNorm, Role::kEval, Role::kEvalEnd};
std::string RoleName(Role role);  // the program's field in the file
inline Phase PhaseOf(Role role) { return role <= Role::kNorm ? Phase::kTrain : Phase::kEval; }

using Planned = v1::PlannedCollective;

struct Plan {
  v1::Model model;
  std::vector<v1::Stage> stages;
  std::vector<v1::TupleType> types;
  std::vector<v1::RankGroup> groups;
  std::vector<Planned> collectives;
  std::array<std::vector<RankProgram>, std::size(kRoles)> programs;  // by role and pipeline rank
  v1::ModelSource source;

  std::vector<RankProgram>& program(Role role) { return programs[static_cast<int>(role)]; }
  const std::vector<RankProgram>& program(Role role) const {
    return programs[static_cast<int>(role)];
  }
  // Of a collective or its wait. Null for any other operation, and for an index out of range.
  const Planned* CollectiveOf(const Op& op) const {
    return op.is_collective() && op.index < collectives.size() ? &collectives[op.index] : nullptr;
  }
  // How many collectives of this purpose a program can have, each with its own `index`.
  size_t IndexCount(const Job& job, Planned::Purpose purpose) const;
  // Into `groups`, whose axes must be valid ones.
  std::optional<size_t> FindGroup(Group wanted) const;
  // The pipeline ranks that hold any of these layers of the job, ascending.
  std::vector<int> Holders(const Job& job, std::span<const int> layers) const;
};

// For compute, a send, a receive, and the start of a stage's gradient reduction.
inline std::optional<Action> ActionOf(const Op& op, const Plan& plan) {
  const auto as = [&](ActionKind kind) {
    return Action{kind, op.stage, static_cast<int32_t>(op.microbatch)};
  };
  const bool gradient = op.direction == Op::kGradient;
  if (op.is_compute()) return as(static_cast<ActionKind>(op.kind - Op::kForward));
  if (op.kind == Op::kSend)
    return as(gradient ? ActionKind::kSendGradient : ActionKind::kSendActivation);
  if (op.kind == Op::kRecv)
    return as(gradient ? ActionKind::kRecvGradient : ActionKind::kRecvActivation);
  const Planned* call = op.kind == Op::kCollective ? plan.CollectiveOf(op) : nullptr;
  if (call == nullptr || call->purpose() != Planned::GRADIENTS) return std::nullopt;
  return Action{ActionKind::kReduceGradients, static_cast<int32_t>(call->index()), 0};
}

// The send that a kWait ends.
inline Action SendEndedBy(const Op& wait) {
  return {wait.direction == Op::kGradient ? ActionKind::kSendGradient : ActionKind::kSendActivation,
          wait.stage, static_cast<int32_t>(wait.microbatch)};
}

// Whether it goes along with a compute action of a stage, to gather or scatter its parameters.
inline bool MovesShards(Planned::Purpose purpose) {
  return purpose == Planned::GATHER || purpose == Planned::BRIEF_GATHER ||
         purpose == Planned::SCATTER;
}

// Whether other work may come between the collective's start and its wait.
inline bool Overlaps(Planned::Purpose purpose) {
  return purpose == Planned::GRADIENTS || purpose == Planned::TIE || purpose == Planned::LOSS ||
         MovesShards(purpose);
}

// The group's axes must be valid ones.
Axes AxesOf(const v1::RankGroup& group);
// Which replicas it has, if it has the data axis.
Replicas ReplicasOf(const v1::RankGroup& group, const Sizes& sizes);

// As plan.proto names it, such as "FORWARD".
std::string KindName(Op::Kind kind);
// Such as "the forward of stage 2, microbatch 0", or "the loss reduction".
std::string Describe(const Op& op, const Plan& plan);
std::string Describe(Planned::Purpose purpose, uint32_t index, const v1::Model& model);

}  // namespace ppc
