// Writes the plan: its stages and types, and each phase's lists.
#include <array>
#include <map>

#include "passes/draft.h"
#include "ppc/schemas/collective_writer.h"
#include "schedules/schedules.h"
#include "simulate/issue_order.h"
#include "simulate/shard_moves.h"

namespace ppc {
namespace {

// The sends and receives of a stage, in the order of ActionKind.
int MessageIndex(const Action& message) {
  return static_cast<int>(message.kind) - static_cast<int>(ActionKind::kSendActivation);
}

Op::Kind KindOf(const Issued& issued) {
  constexpr Op::Kind kKinds[] = {Op::kForward,        Op::kBackward, Op::kBackwardInput,
                                 Op::kBackwardWeight, Op::kSend,     Op::kRecv,
                                 Op::kSend,           Op::kRecv};
  return issued.is_wait ? Op::kWait : kKinds[static_cast<int>(issued.action.kind)];
}

v1::Model WithSizes(v1::Model model, const Sizes& sizes) {
  model.set_version(kFormatVersion);
  model.mutable_cluster()->set_pipeline(sizes.pp);
  model.mutable_cluster()->set_tensor(sizes.tp);
  model.mutable_cluster()->set_context(sizes.cp);
  model.mutable_cluster()->set_data(sizes.dp);
  model.mutable_batch()->set_global(sizes.global_batch());
  model.mutable_batch()->set_micro(sizes.micro);
  model.mutable_batch()->set_accumulation(sizes.accumulation);
  model.mutable_batch()->set_eval_micro(sizes.eval_micro);
  return model;
}

std::vector<v1::Stage> StagesOf(const Layout& layout) {
  std::vector<v1::Stage> stages(layout.ranks.size());
  int first = 0;
  for (size_t i = 0; i < stages.size(); first += layout.layer_counts[i++]) {
    stages[i].set_first_layer(first);
    stages[i].set_layer_count(layout.layer_counts[i]);
    stages[i].set_rank(layout.ranks[i]);
  }
  return stages;
}

class ProgramWriter {
 public:
  ProgramWriter(const Draft& draft, Plan& plan)
      : draft_(draft),
        job_(*draft.job),
        plan_(plan),
        collectives_(job_, plan),
        message_types_(plan.stages.size()) {
    for (const TieSpec& tie : job_.ties) tie_holders_.push_back(plan.Holders(job_, tie.layers));
  }

  void Run() {
    WriteStep(Role::kTrain);
    WriteReduction(Role::kNorm, Planned::NORM);
    if (!job_.eval) return;
    WriteStep(Role::kEval);
    WriteReduction(Role::kEvalEnd, Planned::LOSS);
  }

 private:
  // Each end states what its own layer declares.
  uint32_t TypeOf(const Action& message) {
    std::optional<uint32_t>& known = message_types_[message.stage][MessageIndex(message)];
    if (known) return *known;
    const v1::Stage& stage = plan_.stages[message.stage];
    const bool at_outputs = message.other_stage() > message.stage;
    const int copy =
        static_cast<int>(stage.first_layer() + (at_outputs ? stage.layer_count() - 1 : 0));
    const v1::Layer& layer = draft_.input.model.layers(job_.LayerIndexOf(copy));
    v1::TupleType type;
    for (const v1::Tensor& member : at_outputs ? layer.outputs() : layer.inputs()) {
      if (!message.carries_gradient() || member.requires_grad()) *type.add_members() = member;
    }
    const auto [entry, is_new] =
        type_indices_.try_emplace(type.SerializeAsString(), plan_.types.size());
    if (is_new) plan_.types.push_back(type);
    return *(known = entry->second);
  }

  void WriteStep(Role role) {
    const Phase phase = PhaseOf(role);
    Boundaries boundaries(job_, phase);
    Pipeline pipeline = boundaries.PipelineOf(draft_.layout);
    const ActionLists eval_order =
        phase == Phase::kEval ? EvaluationOrder(pipeline) : ActionLists();
    const ActionLists& order = phase == Phase::kEval ? eval_order : draft_.order;
    KeepWhatFits(pipeline, order, phase, job_.memory_bytes);
    const bool needs_rows = job_.NeedsRows(phase);
    std::vector<std::vector<Issued>> lists = OrderIssue(pipeline, order, phase);
    for (int rank = 0; rank < pipeline.ranks; ++rank) {
      const std::vector<Issued> issued = std::move(lists[rank]);
      RankProgram& list = plan_.program(role).emplace_back();
      list.ops.reserve(issued.size() + 2 * (job_.ties.size() + job_.collectives.size()) + 64);
      collectives_.Add(phase, Planned::PROLOGUE, 0, list.ops);
      if (phase == Phase::kTrain) collectives_.Add(phase, Planned::WEIGHTS, 0, list.ops);
      if (needs_rows) collectives_.Add(phase, Planned::ROWS, 0, list.ops);
      WriteActions(phase, issued, AssignSlots(pipeline, issued), list);
      WriteClosing(phase, rank, list.ops);
    }
  }

  void WriteMove(Phase phase, const Issued& issued, std::vector<Op>& ops) {
    const int stage = issued.action.stage;
    const auto purpose = static_cast<Planned::Purpose>(issued.move);
    if (issued.move == ShardMove::kRelease) {
      ops.push_back({.kind = Op::kRelease, .stage = static_cast<uint16_t>(stage)});
    } else if (issued.is_wait) {
      collectives_.WaitFor(phase, purpose, stage, ops);
    } else {
      collectives_.Add(phase, purpose, stage, ops);
    }
  }

  void WriteActions(Phase phase, const std::vector<Issued>& all, const SlotAssignment& slots,
                    RankProgram& list) {
    list.slot_bytes.assign(slots.slot_bytes.begin(), slots.slot_bytes.end());
    auto slot = slots.slot_of_receive.begin();
    for (const Issued& issued : all) {
      const Action& action = issued.action;
      if (issued.move != ShardMove::kNone) {
        WriteMove(phase, issued, list.ops);
        continue;
      }
      if (action.kind == ActionKind::kReduceGradients) {
        collectives_.Add(Phase::kTrain, Planned::GRADIENTS, action.stage, list.ops);
        continue;
      }
      Op& op = list.ops.emplace_back(
          Op{.kind = KindOf(issued),
             .direction = action.carries_gradient() ? Op::kGradient : Op::kActivation,
             .stage = static_cast<uint16_t>(action.stage),
             .microbatch = static_cast<uint32_t>(action.microbatch)});
      if (!op.is_message()) continue;
      op.peer = draft_.layout.ranks[action.other_stage()];
      op.type = TypeOf(action);
      if (action.is_recv()) op.slot = *slot++;
    }
  }

  void WriteClosing(Phase phase, int rank, std::vector<Op>& ops) {
    for (int i = 0; phase == Phase::kTrain && i < std::ssize(job_.ties); ++i) {
      if (std::ranges::binary_search(tie_holders_[i], rank))
        collectives_.Add(phase, Planned::TIE, i, ops);
    }
    if (phase == Phase::kTrain) collectives_.Add(phase, Planned::LOSS, 0, ops);
    if (job_.NeedsEpilogue(phase)) collectives_.Add(phase, Planned::EPILOGUE, 0, ops);
    for (int i = 0; i < std::ssize(job_.collectives); ++i) {
      if (job_.collectives[i].phase == phase) collectives_.Add(phase, Planned::TRAINER, i, ops);
    }
    collectives_.WaitForAll(ops);
  }

  void WriteReduction(Role role, Planned::Purpose purpose) {
    std::vector<Op> ops;
    collectives_.Add(PhaseOf(role), purpose, 0, ops);
    collectives_.WaitForAll(ops);
    plan_.program(role).assign(job_.sizes.pp, {.ops = ops});
  }

  const Draft& draft_;
  const Job& job_;
  Plan& plan_;
  CollectiveWriter collectives_;
  std::vector<std::array<std::optional<uint32_t>, 4>> message_types_;  // by stage
  std::map<std::string, uint32_t> type_indices_;
  std::vector<std::vector<int>> tie_holders_;
};

}  // namespace

bool EmitPlan(Draft& draft) {
  const auto& [model, source] = draft.input;
  const auto plan = std::make_shared<Plan>(Plan{.model = WithSizes(model, draft.job->sizes),
                                                .stages = StagesOf(draft.layout),
                                                .source = RecordSource(model, source)});
  if (!draft.options.model_path.empty()) plan->source.set_file(draft.options.model_path);
  ProgramWriter(draft, *plan).Run();
  draft.result.file = {plan, SourceMap(source.file())};
  return true;
}

}  // namespace ppc
