#include <fmt/format.h>

#include "ppc/verifier/explanations.h"
#include "schedule/action_index.h"

namespace ppc {
namespace {

using enum ActionKind;

class DataflowCheck {
 public:
  DataflowCheck(const ActionIndex& actions, const DataflowRules& rules, const Location& whole,
                Diagnostics& out)
      : actions_(actions), layout_(actions.layout()), rules_(rules), whole_(whole), out_(out) {}

  void Run() {
    for (int stage = 0; stage < layout_.stage_count(); ++stage) {
      for (int microbatch = 0; microbatch < layout_.microbatches; ++microbatch) {
        CheckForward(stage, microbatch);
        if (rules_.backward) CheckBackward(stage, microbatch);
      }
      if (rules_.backward) CheckReduction(stage);
    }
  }

 private:
  bool Has(const Action& action) const { return actions_.At(action) != ActionIndex::kAbsent; }

  // The whole backward, unless only its half is there.
  Action Backward(ActionKind half, int stage, int microbatch) const {
    const Action split{half, stage, microbatch};
    return Has(split) ? split : Action{kBackward, stage, microbatch};
  }

  Diagnostic& Report(const Action& about, std::string message) {
    return out_
        .Error(Code::kBadDataflow, fmt::format("rank {} {}", layout_.rank[about.stage], message))
        .With({{"rank", layout_.rank[about.stage]},
               {"stage", about.stage},
               {"microbatch", about.microbatch}});
  }

  // `neighbour` is a related action to point at, if it is there.
  void Require(const Action& action, const Action& neighbour) {
    if (Has(action) || out_.Flooded(Code::kBadDataflow)) return;
    Report(action, fmt::format("lacks {}", Describe(action)))
        .At(Has(neighbour) ? actions_.Locate(neighbour.stage, actions_.At(neighbour)) : whole_)
        .Help(fmt::format("add {} to that rank's list", CellText(action)));
  }

  // Both are on one rank. A missing one has been reported as missing.
  void RequireOrder(const Action& first, const Action& second, std::string_view reason = {}) {
    if (!Has(second) || actions_.At(first) < actions_.At(second) ||
        out_.Flooded(Code::kBadDataflow)) {
      return;
    }
    Report(second, fmt::format("has {} before {}", Describe(second), Describe(first)))
        .At(actions_.Locate(second.stage, actions_.At(second)))
        .At(actions_.Locate(first.stage, actions_.At(first)))
        .Note(std::string(reason))
        .Help(fmt::format("move {} after {}", CellText(second), CellText(first)));
  }

  // What `producer` makes reaches `consumer`: directly on one rank, else by a send and a receive.
  void CheckHandOver(const Action& producer, const Action& consumer, ActionKind send_kind,
                     ActionKind recv_kind) {
    if (layout_.rank[producer.stage] == layout_.rank[consumer.stage]) {
      return RequireOrder(producer, consumer);
    }
    if (!rules_.messages) return;
    const Action send{send_kind, producer.stage, producer.microbatch};
    const Action recv{recv_kind, consumer.stage, consumer.microbatch};
    // Where only one end is missing, matching reports the other.
    if (!Has(send)) Require(recv, consumer);
    RequireOrder(producer, send);
    RequireOrder(recv, consumer);
  }

  void CheckForward(int stage, int microbatch) {
    const Action forward{kForward, stage, microbatch};
    Require(forward, Backward(kBackwardInput, stage, microbatch));
    if (stage > 0) {
      CheckHandOver({kForward, stage - 1, microbatch}, forward, kSendActivation, kRecvActivation);
    }
    if (rules_.torch_runtime && stage + 1 == layout_.stage_count() && microbatch > 0) {
      RequireOrder({kForward, stage, microbatch - 1}, forward,
                   "PyTorch keeps the losses in the order computed, so the last stage must take "
                   "its microbatches in order");
    }
  }

  void CheckBackward(int stage, int microbatch) {
    const Action forward{kForward, stage, microbatch};
    const Action whole{kBackward, stage, microbatch};
    const Action input{kBackwardInput, stage, microbatch};
    const Action weight{kBackwardWeight, stage, microbatch};
    if (!Has(input) && !Has(weight)) {
      Require(whole, forward);
    } else if (!Has(whole)) {
      Require(input, weight);
      Require(weight, input);
      RequireOrder(input, weight);
    } else if (!out_.Flooded(Code::kBadDataflow)) {
      const Action& half = Has(input) ? input : weight;
      Report(whole, fmt::format("has {}, and also {}", Describe(whole), Describe(half)))
          .At(actions_.Locate(stage, actions_.At(half)))
          .At(actions_.Locate(stage, actions_.At(whole)))
          .Help("keep either the whole backward, or its two halves");
    }
    const Action first_part = Backward(kBackwardInput, stage, microbatch);
    RequireOrder(forward, first_part);
    if (rules_.torch_runtime) {
      RequireOrder({kSendActivation, stage, microbatch}, first_part,
                   "PyTorch drops a stage's outputs at their backward");
    }
    if (stage > 0 && layout_.returns_gradient[stage]) {
      CheckHandOver(first_part, Backward(kBackwardInput, stage - 1, microbatch), kSendGradient,
                    kRecvGradient);
    }
  }

  void CheckReduction(int stage) {
    const Action reduction{kReduceGradients, stage, 0};
    Action last = Backward(kBackwardWeight, stage, 0);
    for (int microbatch = 1; microbatch < layout_.microbatches; ++microbatch) {
      const Action gradient = Backward(kBackwardWeight, stage, microbatch);
      if (actions_.At(gradient) > actions_.At(last)) last = gradient;
    }
    if (rules_.reduction_required) Require(reduction, last);
    RequireOrder(last, reduction,
                 "that gradient would be left out of the reduction, without any error");
  }

  const ActionIndex& actions_;
  const StageLayout& layout_;
  const DataflowRules& rules_;
  const Location& whole_;
  Diagnostics& out_;
};

}  // namespace

void CheckDataflow(const ActionIndex& actions, const DataflowRules& rules, const Location& whole,
                   Diagnostics& out) {
  DataflowCheck(actions, rules, whole, out).Run();
}

constexpr Explanation about::kBadDataflow = {
    "Work is missing, repeated, or comes before its inputs",
    "Each stage must compute each microbatch once, from inputs that are there. Each reduction "
    "must come once, after the last gradient, and no receive buffer may be refilled while it is "
    "in use. Most such faults give wrong gradients and no error.",
    "0F0,0I0,0REDUCE_GRAD,0W0", "0F0,0I0,0W0,0REDUCE_GRAD"};

}  // namespace ppc
