// Writes the plan: its stages and types, and each phase's lists.
#include <array>
#include <map>

#include "passes/draft.h"
#include "schedules/schedules.h"
#include "simulate/issue_order.h"

namespace ppc {
namespace {

using Op = v1::Op;

// The sends and receives of a stage, in the order of ActionKind.
int MessageIndex(const Action& message) {
  return static_cast<int>(message.kind) - static_cast<int>(ActionKind::kSendActivation);
}

Op::Kind KindOf(const Issued& issued) {
  constexpr Op::Kind kKinds[] = {
      Op::FORWARD, Op::BACKWARD, Op::BACKWARD_INPUT, Op::BACKWARD_WEIGHT, Op::SEND,
      Op::RECV,    Op::SEND,     Op::RECV,           Op::REDUCE_GRADIENTS};
  return issued.is_wait ? Op::WAIT : kKinds[static_cast<int>(issued.action.kind)];
}

void Add(v1::RankProgram& list, Op::Kind kind, size_t index = 0) {
  Op& op = *list.add_ops();
  op.set_kind(kind);
  op.set_index(static_cast<uint32_t>(index));
}

class Emitter {
 public:
  Emitter(const Draft& draft, v1::Plan& plan) : draft_(draft), job_(*draft.job), plan_(plan) {}

  void Run() {
    plan_.set_format(std::string(kPlanFormat));
    plan_.set_version(kFormatVersion);
    EmitModel();
    EmitStages();
    EmitStep(Phase::kTrain, *plan_.mutable_train());
    EmitReduction(Op::REDUCE_NORM, *plan_.mutable_norm());
    if (job_.eval) {
      EmitStep(Phase::kEval, *plan_.mutable_eval());
      EmitReduction(Op::REDUCE_LOSS, *plan_.mutable_eval_end());
    }
    *plan_.mutable_source() = RecordSource(draft_.input.model, draft_.input.source);
    if (!draft_.options.model_path.empty())
      plan_.mutable_source()->set_file(draft_.options.model_path);
    plan_.set_complete(true);
  }

 private:
  void EmitModel() {
    v1::Model& model = *plan_.mutable_model() = draft_.input.model;
    const Sizes& sizes = job_.sizes;
    model.set_version(kFormatVersion);
    model.mutable_cluster()->set_pipeline(sizes.pp);
    model.mutable_cluster()->set_tensor(sizes.tp);
    model.mutable_cluster()->set_context(sizes.cp);
    model.mutable_cluster()->set_data(sizes.dp);
    model.mutable_batch()->set_global(sizes.global_batch());
    model.mutable_batch()->set_micro(sizes.micro);
    model.mutable_batch()->set_accumulation(sizes.accumulation);
    model.mutable_batch()->set_eval_micro(sizes.eval_micro);
  }

  void EmitStages() {
    int first = 0;
    for (size_t i = 0; i < draft_.layout.ranks.size(); first += draft_.layout.layer_counts[i++]) {
      v1::Stage& stage = *plan_.add_stages();
      stage.set_first_layer(first);
      stage.set_layer_count(draft_.layout.layer_counts[i]);
      stage.set_rank(draft_.layout.ranks[i]);
    }
    message_types_.resize(plan_.stages_size());
  }

  // Each end states what its own layer declares.
  uint32_t TypeOf(const Action& message) {
    std::optional<uint32_t>& known = message_types_[message.stage][MessageIndex(message)];
    if (known) return *known;
    const v1::Stage& stage = plan_.stages(message.stage);
    const bool at_outputs = message.other_stage() > message.stage;
    const int copy =
        static_cast<int>(stage.first_layer() + (at_outputs ? stage.layer_count() - 1 : 0));
    const v1::Layer& layer = draft_.input.model.layers(job_.LayerIndexOf(copy));
    v1::TupleType type;
    for (const v1::Tensor& member : at_outputs ? layer.outputs() : layer.inputs()) {
      if (!message.carries_gradient() || member.requires_grad()) *type.add_members() = member;
    }
    const auto [entry, is_new] =
        type_indices_.try_emplace(type.SerializeAsString(), plan_.types_size());
    if (is_new) *plan_.add_types() = type;
    return *(known = entry->second);
  }

  void EmitStep(Phase phase, v1::Program& program) {
    Boundaries boundaries(job_, phase);
    const Pipeline pipeline = boundaries.PipelineOf(draft_.layout);
    const ActionLists eval_order =
        phase == Phase::kEval ? EvaluationOrder(pipeline) : ActionLists();
    const ActionLists& order = phase == Phase::kEval ? eval_order : draft_.order;
    std::vector<std::vector<Issued>> lists = OrderIssue(pipeline, order, phase);
    for (int rank = 0; rank < pipeline.ranks; ++rank) {
      const std::vector<Issued> issued = std::move(lists[rank]);
      v1::RankProgram& list = *program.add_ranks();
      list.mutable_ops()->Reserve(
          static_cast<int>(issued.size() + job_.ties.size() + job_.collectives.size()) + 4);
      Add(list, Op::PROLOGUE);
      if (phase == Phase::kTrain) Add(list, Op::SUM_WEIGHTS);
      EmitActions(issued, AssignSlots(pipeline, issued), list);
      EmitClosing(phase, rank, list);
    }
  }

  void EmitActions(const std::vector<Issued>& all, const SlotAssignment& slots,
                   v1::RankProgram& list) {
    list.mutable_slot_bytes()->Add(slots.slot_bytes.begin(), slots.slot_bytes.end());
    auto slot = slots.slot_of_receive.begin();
    for (const Issued& issued : all) {
      const Action& action = issued.action;
      Op& op = *list.add_ops();
      op.set_kind(KindOf(issued));
      op.set_stage(action.stage);
      op.set_microbatch(action.microbatch);
      if (action.carries_gradient()) op.set_direction(Op::GRADIENT);
      if (!action.is_message() || issued.is_wait) continue;
      op.set_peer(draft_.layout.ranks[action.other_stage()]);
      op.set_type(TypeOf(action));
      if (action.is_recv()) op.set_slot(*slot++);
    }
  }

  bool Holds(int rank, const TieSpec& tie) const {
    return std::ranges::any_of(plan_.stages(), [&](const v1::Stage& stage) {
      return static_cast<int>(stage.rank()) == rank &&
             job_.Holds(tie, static_cast<int>(stage.first_layer()),
                        static_cast<int>(stage.layer_count()));
    });
  }

  void EmitClosing(Phase phase, int rank, v1::RankProgram& list) const {
    for (size_t i = 0; phase == Phase::kTrain && i < job_.ties.size(); ++i) {
      if (Holds(rank, job_.ties[i])) Add(list, Op::REDUCE_TIE, i);
    }
    if (phase == Phase::kTrain) Add(list, Op::REDUCE_LOSS);
    if (job_.NeedsEpilogue(phase)) Add(list, Op::EPILOGUE);
    for (size_t i = 0; i < job_.collectives.size(); ++i) {
      if (job_.collectives[i].phase == phase) Add(list, Op::COLLECTIVE, i);
    }
  }

  void EmitReduction(Op::Kind kind, v1::Program& program) const {
    for (int rank = 0; rank < job_.sizes.pp; ++rank) Add(*program.add_ranks(), kind);
  }

  const Draft& draft_;
  const Job& job_;
  v1::Plan& plan_;
  std::vector<std::array<std::optional<uint32_t>, 4>> message_types_;  // by stage
  std::map<std::string, uint32_t> type_indices_;
};

}  // namespace

bool EmitPlan(Draft& draft) {
  draft.result.file = {NewPlan(), SourceMap(draft.input.source.file())};
  Emitter(draft, *draft.result.file.plan).Run();
  return true;
}

}  // namespace ppc
