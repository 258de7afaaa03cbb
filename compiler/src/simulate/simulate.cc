#include "ppc/compiler/simulate.h"

#include <algorithm>

#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/plan.h"
#include "simulate/issued_time.h"
#include "simulate/memory.h"

namespace ppc {
namespace {

Layout LayoutOf(const Plan& plan) {
  Layout layout;
  for (const v1::Stage& stage : plan.stages) {
    layout.layer_counts.push_back(static_cast<int>(stage.layer_count()));
    layout.ranks.push_back(static_cast<int>(stage.rank()));
  }
  return layout;
}

std::vector<Issued> IssuedBy(const Plan& plan, const RankProgram& program) {
  std::vector<Issued> list;
  for (const Op& op : program.ops) {
    if (const std::optional<Action> action = ActionOf(op, plan)) list.push_back({*action});
    if (op.kind == Op::kWait) list.push_back({SendEndedBy(op), true});
    const Planned* call = plan.CollectiveOf(op);
    if (op.kind == Op::kRelease) {
      list.push_back({{ActionKind::kReduceGradients, op.stage, 0}, false, ShardMove::kRelease});
    } else if (call != nullptr && MovesShards(call->purpose())) {
      list.push_back({{ActionKind::kReduceGradients, static_cast<int32_t>(call->index()), 0},
                      op.kind == Op::kCollectiveWait,
                      static_cast<ShardMove>(call->purpose())});
    }
  }
  return list;
}

RankMemory MemoryOf(const Pipeline& pipeline, const Plan& plan, int rank, const RankProgram& list,
                    std::vector<int64_t>* levels = nullptr) {
  std::vector<int64_t> slot_bytes;
  slot_bytes.reserve(list.slot_bytes.size());
  for (const uint64_t bytes : list.slot_bytes) {
    slot_bytes.push_back(Saturate(bytes));
  }
  return MeasureRank(pipeline, rank, IssuedBy(plan, list), slot_bytes, levels);
}

void AddPeaks(const Pipeline& pipeline, const Plan& plan, Role role, Simulation& simulation) {
  for (int index = 0; index < pipeline.ranks; ++index) {
    const RankMemory memory = MemoryOf(pipeline, plan, index, plan.program(role)[index]);
    Simulation::Rank& rank = simulation.ranks[index];
    rank.parameter_bytes = memory.parameters;
    rank.peak_activation_bytes = std::max(rank.peak_activation_bytes, memory.peak_activations);
    rank.peak_bytes = std::max(rank.peak_bytes, memory.peak);
  }
}

Simulation::Rank Follow(const Pipeline& pipeline, const Plan& plan, const RankProgram& program,
                        const std::vector<Timing::Slot>& slots, bool with_events) {
  Simulation::Rank rank;
  auto slot = slots.begin();
  int64_t first_start = -1;
  for (const Op& op : program.ops) {
    const std::optional<Action> action = ActionOf(op, plan);
    if (!action || !action->is_compute()) continue;
    const int64_t end = slot++->end;
    const int64_t start = end - pipeline.Duration(*action);
    if (first_start < 0) first_start = start;
    rank.busy += end - start;
    rank.span = end - first_start;
    if (with_events) rank.compute.push_back({*action, start, end});
    const std::optional<Action> send = pipeline.SendAfter(*action);
    if (!send) continue;
    ++rank.messages_sent;
    rank.bytes_sent = SaturatingAdd(
        rank.bytes_sent, pipeline.stages[send->stage].sent_bytes[send->carries_gradient() ? 1 : 0]);
    if (with_events) rank.sends.push_back({*send, end, end + pipeline.Delay(*send)});
  }
  return rank;
}

void DescribeCompute(const Pipeline& pipeline, const Plan& plan, int rank,
                     std::vector<Simulation::Event>& events) {
  std::vector<int64_t> levels;
  MemoryOf(pipeline, plan, rank, plan.program(Role::kTrain)[rank], &levels);
  int64_t held = 0;
  for (size_t i = 0; i < events.size(); ++i) {
    Simulation::Event& event = events[i];
    const Overhead& overhead = pipeline.stages[event.action.stage].overhead;
    const ActionKind kind = event.action.kind;
    event.held_bytes = held += pipeline.HeldChange(event.action);
    event.peak_bytes = levels[i];
    event.waiting =
        kind == ActionKind::kForward
            ? overhead.WaitIn(Pass::kForward)
            : (kind == ActionKind::kBackwardWeight ? 0 : overhead.WaitIn(Pass::kBackwardInput)) +
                  (kind == ActionKind::kBackwardInput ? 0 : overhead.WaitIn(Pass::kBackwardWeight));
  }
}

}  // namespace

std::string_view Simulation::Chore::Name() const {
  constexpr std::string_view kNames[] = {"weight gather",      "gradient scatter",
                                         "gradient reduction", "sum of a tied gradient",
                                         "optimizer step",     "trainer's collectives"};
  return kNames[static_cast<int>(kind)];
}

std::vector<std::pair<std::string_view, int64_t>> Simulation::Shares::Named() const {
  return {{"compute", compute},     {"recomputation", recomputation},
          {"tensor", tensor},       {"context", context},
          {"expert", expert},       {"data", data},
          {"optimizer", optimizer}, {"bubble", bubble}};
}

int64_t Simulation::PeakBytes() const {
  return std::ranges::max_element(ranks, {}, &Rank::peak_bytes)->peak_bytes;
}

int64_t Simulation::PeakActivationBytes() const {
  return std::ranges::max_element(ranks, {}, &Rank::peak_activation_bytes)->peak_activation_bytes;
}

ActionLists ComputeOrderOf(const Plan& plan) {
  ActionLists order;
  for (const RankProgram& program : plan.program(Role::kTrain)) {
    std::vector<Action>& list = order.emplace_back();
    for (const Op& op : program.ops) {
      if (const std::optional<Action> action = ActionOf(op, plan); action && action->is_compute()) {
        list.push_back(*action);
      }
    }
  }
  return order;
}

Simulation Simulate(const Plan& plan, bool with_events) {
  Diagnostics faults;
  const std::optional<Job> job = AnalyzeModel(plan.model, SourceMap("plan"), faults);
  if (!faults.ok()) throw Error(std::move(faults));
  const Pipeline pipeline = Boundaries(*job, Phase::kTrain).PipelineOf(LayoutOf(plan));
  const ActionLists order = ComputeOrderOf(plan);
  std::optional<Timing> timing = Time(pipeline, order);
  // A plan from elsewhere may let a frozen stage run ahead, which the compiler never does.
  if (!timing) timing = Time(pipeline, order, Phase::kTrain, Frozen::kRunsAhead);
  if (!timing) {
    throw Error(Code::kDeadlock, "the plan's compute order deadlocks",
                "run `ppc verify` on it, to see the cycle");
  }

  Simulation simulation{.step_time = timing->step_time};
  std::vector<std::vector<Issued>> lists;
  for (int index = 0; index < pipeline.ranks; ++index) {
    const RankProgram& program = plan.program(Role::kTrain)[index];
    Simulation::Rank& rank = simulation.ranks.emplace_back(
        Follow(pipeline, plan, program, timing->slots[index], with_events));
    lists.push_back(IssuedBy(plan, program));
    simulation.span = std::max(simulation.span, rank.span);
    simulation.busy = std::max(simulation.busy, rank.busy);
  }
  AddPeaks(pipeline, plan, Role::kTrain, simulation);
  if (job->eval) {
    AddPeaks(Boundaries(*job, Phase::kEval).PipelineOf(LayoutOf(plan)), plan, Role::kEval,
             simulation);
  }
  std::vector<Simulation::Rank> played(pipeline.ranks);
  const IssuedStep step = PlayStep(pipeline, lists, with_events ? &played : nullptr);
  simulation.issued_time = step.time;
  simulation.shares = step.shares;
  for (int index = 0; with_events && index < pipeline.ranks; ++index) {
    Simulation::Rank& rank = simulation.ranks[index];
    // Lists that need weaker semantics than STRICT keep the times without contention.
    if (step.time > 0) {
      rank.compute = std::move(played[index].compute);
      rank.sends = std::move(played[index].sends);
      rank.chores = std::move(played[index].chores);
    }
    DescribeCompute(pipeline, plan, index, rank.compute);
  }
  return simulation;
}

}  // namespace ppc
