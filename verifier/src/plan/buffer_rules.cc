// Any output or input gradient of a stage may alias what the stage received: a mask passes straight
// through, and the gradient of `x + w` is the very tensor that came in. A neighbour on the same
// rank inherits such aliases. So a slot is in use until the whole run of neighbouring local stages
// has finished with that microbatch, and the sends from the run have ended.
#include <fmt/format.h>

#include <algorithm>

#include "plan/plan_rules.h"
#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/plan.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

int32_t LastUse(const Action& recv, const ActionIndex& actions, const WaitIndices& waits) {
  const StageLayout& layout = actions.layout();
  const auto wait_for = [&](ActionKind kind, int stage) {
    const Action send{kind, stage, recv.microbatch};
    return layout.Needs(send) ? waits[actions.Signature(send)] : ActionIndex::kAbsent;
  };
  int32_t last = ActionIndex::kAbsent;
  for (int stage = recv.stage;
       stage >= 0 && stage < layout.stage_count() && layout.rank[stage] == layout.rank[recv.stage];
       stage += recv.carries_gradient() ? -1 : 1) {
    last = std::max({last, actions.WeightGradientAt(stage, recv.microbatch),
                     wait_for(ActionKind::kSendGradient, stage)});
    if (recv.carries_gradient()) continue;
    last = std::max({last, actions.At({ActionKind::kForward, stage, recv.microbatch}),
                     wait_for(ActionKind::kSendActivation, stage)});
  }
  return last;
}

void CheckReuse(const PlanProgram& plan, int rank, const ActionIndex& actions,
                const WaitIndices& waits, Diagnostics& out) {
  struct Occupant {
    int32_t recv = ActionIndex::kAbsent;
    int32_t last_use = ActionIndex::kAbsent;
  };
  const RankProgram& list = plan.rank(rank);
  std::vector<Occupant> slots(std::ssize(list.slot_bytes));
  for (int index = 0; index < std::ssize(list.ops); ++index) {
    const Op& op = list.ops[index];
    if (op.kind != Op::kRecv) continue;
    const Occupant previous =
        std::exchange(slots[op.slot], {index, LastUse(*ActionOf(op, plan.plan), actions, waits)});
    if (previous.last_use < index || out.Flooded(Code::kBadDataflow)) continue;
    out.Error(Code::kBadDataflow,
              fmt::format("on rank {}, {} overwrites slot {} while it is in use", rank,
                          Describe(op, plan.plan), op.slot))
        .At(plan.Locate(rank, index))
        .At(plan.Locate(rank, previous.last_use))
        .Note(fmt::format("it was filled by {}, and may be read until {}",
                          Describe(list.ops[previous.recv], plan.plan),
                          Describe(list.ops[previous.last_use], plan.plan)))
        .With({{"rank", rank}, {"slot", op.slot}})
        .Help("receive into another slot, or later");
  }
}

void CheckFit(const PlanProgram& plan, int rank, int index, const ProofContext& context) {
  const Op& op = plan.rank(rank).ops[index];
  const int64_t room = Saturate(plan.rank(rank).slot_bytes[op.slot]);
  const Expr needed = SlotBytes(plan.types[op.type]);
  const Location where{plan.source.file()};  // Finding the line would parse a text plan again.
  const std::string recv = Describe(op, plan.plan);
  // Past a typical size, the executor enlarges the slot.
  const auto example = context.WithCostedRanges().FindMicrobatch(Less(room, needed), plan.phase(),
                                                                 recv + " fits its slot", where);
  if (!example) return;
  Diagnostic& error =
      context.out
          .Error(Code::kBadDataflow,
                 fmt::format("on rank {}, {} needs {}, but slot {} has {}", rank, recv,
                             Count(*Evaluate(needed, LookupIn(example->values)), "byte"), op.slot,
                             Grouped(room)))
          .At(plan.Locate(rank, index))
          .Help("enlarge the slot, or compile the model again");
  context.ShowExample(*example, needed.Names(), error);
}

}  // namespace

WaitIndices CheckWaits(const PlanProgram& plan, const ActionIndex& actions, Diagnostics& out) {
  const StageLayout& layout = actions.layout();
  WaitIndices waits(actions.signature_count(), ActionIndex::kAbsent);
  for (int rank = 0; rank < plan.rank_count(); ++rank) {
    const RankProgram& list = plan.rank(rank);
    const auto report = [&](int index, const Action& send, std::string_view fault,
                            std::string help) {
      if (out.Flooded(Code::kBadDataflow)) return;
      out.Error(Code::kBadDataflow, fmt::format("rank {} {} {}", rank, fault, Describe(send)))
          .At(plan.Locate(rank, index))
          .With({{"rank", rank}, {"stage", send.stage}, {"microbatch", send.microbatch}})
          .Help(std::move(help));
    };
    for (int index = 0; index < std::ssize(list.ops); ++index) {
      if (list.ops[index].kind != Op::kWait) continue;
      const Action send = SendEndedBy(list.ops[index]);
      const bool issued = layout.rank[send.stage] == rank &&
                          actions.At(send) != ActionIndex::kAbsent && actions.At(send) < index;
      if (!issued) {
        report(index, send, "waits for a send that it has not issued:",
               "move the wait after its send, or remove it");
      } else if (std::exchange(waits[actions.Signature(send)], index) != ActionIndex::kAbsent) {
        report(index, send, "waits twice for", "remove one wait");
      }
    }
    for (int index = 0; index < std::ssize(list.ops); ++index) {
      if (list.ops[index].kind != Op::kSend) continue;
      const Action send = *ActionOf(list.ops[index], plan.plan);
      if (layout.rank[send.stage] != rank || actions.At(send) != index ||
          waits[actions.Signature(send)] != ActionIndex::kAbsent) {
        continue;
      }
      report(index, send, "never waits for",
             "add a WAIT after it, so that its tensors are kept until they have been sent");
    }
  }
  return waits;
}

void CheckSlots(const PlanProgram& plan, const ActionIndex& actions, const WaitIndices& waits,
                const ProofContext& context) {
  std::set<std::pair<uint32_t, uint64_t>> checked;  // type and slot size
  for (int rank = 0; rank < plan.rank_count(); ++rank) {
    CheckReuse(plan, rank, actions, waits, context.out);
    const RankProgram& list = plan.rank(rank);
    for (int index = 0; index < std::ssize(list.ops); ++index) {
      const Op& op = list.ops[index];
      if (op.kind == Op::kRecv && checked.insert({op.type, list.slot_bytes[op.slot]}).second) {
        CheckFit(plan, rank, index, context);
      }
    }
  }
}

}  // namespace ppc
