#include <fmt/format.h>

#include <algorithm>

#include "plan/plan_rules.h"
#include "ppc/schemas/plan_ops.h"

namespace ppc {
namespace {

using Op = v1::Op;

// A collective that a rank must have, and the places where it may stand.
struct Duty {
  Op::Kind kind;
  uint32_t index = 0;
  int32_t earliest = 0;
  int32_t latest = INT32_MAX;
  std::string_view rule;
  int32_t found = ActionIndex::kAbsent;
};

class RankDuties {
 public:
  RankDuties(const PlanProgram& plan, const ActionIndex& actions, int rank)
      : plan_(plan), actions_(actions), rank_(rank) {}

  std::vector<Duty> List() {
    if (plan_.role == Role::kNorm) return {{Op::REDUCE_NORM}};
    if (plan_.role == Role::kEvalEnd) return {{Op::REDUCE_LOSS}};
    duties_.push_back({Op::PROLOGUE, 0, 0, 0, "it must come first"});
    if (plan_.role == Role::kTrain) AddTrainingReductions();
    AddClosingCollectives();
    return std::move(duties_);
  }

 private:
  void AddTrainingReductions() {
    duties_.push_back({Op::SUM_WEIGHTS, 0, 1, 1, "it must follow the prologue at once"});
    const Job& job = plan_.job;
    int32_t last_forward = ActionIndex::kAbsent;
    std::map<uint32_t, int32_t> last_gradient_of_tie;
    for (int stage = 0; stage < plan_.plan.stages_size(); ++stage) {
      const v1::Stage& layers = plan_.plan.stages(stage);
      if (static_cast<int>(layers.rank()) != rank_) continue;
      for (int microbatch = 0; microbatch < job.sizes.accumulation; ++microbatch) {
        last_forward =
            std::max(last_forward, actions_.At({ActionKind::kForward, stage, microbatch}));
      }
      const int32_t last_gradient = actions_.LastGradientAt(stage);
      for (uint32_t tie = 0; tie < job.ties.size(); ++tie) {
        if (!job.Holds(job.ties[tie], static_cast<int>(layers.first_layer()),
                       static_cast<int>(layers.layer_count()))) {
          continue;
        }
        last_gradient_of_tie[tie] = std::max(last_gradient_of_tie[tie], last_gradient);
      }
    }
    for (const auto& [tie, last] : last_gradient_of_tie) {
      duties_.push_back(
          {Op::REDUCE_TIE, tie, last + 1, INT32_MAX,
           "it must follow the last gradient of each stage that holds the parameter"});
    }
    duties_.push_back({Op::REDUCE_LOSS, 0, last_forward + 1, INT32_MAX,
                       "it must follow the rank's last forward"});
  }

  void AddClosingCollectives() {
    const size_t first = duties_.size();
    if (plan_.job.NeedsEpilogue(plan_.phase())) duties_.push_back({Op::EPILOGUE});
    for (uint32_t i = 0; i < plan_.job.collectives.size(); ++i) {
      if (plan_.job.collectives[i].phase == plan_.phase()) duties_.push_back({Op::COLLECTIVE, i});
    }
    for (size_t i = first; i < duties_.size(); ++i) {
      duties_[i].earliest = duties_[i].latest =
          plan_.rank(rank_).ops_size() - static_cast<int32_t>(duties_.size() - i);
      duties_[i].rule =
          "the epilogue and then the trainer's collectives, in the model's order, must end the "
          "list";
    }
  }

  const PlanProgram& plan_;
  const ActionIndex& actions_;
  int rank_;
  std::vector<Duty> duties_;
};

std::string Describe(const Duty& duty, const v1::Model& model) {
  Op op;
  op.set_kind(duty.kind);
  op.set_index(duty.index);
  return ppc::Describe(op, model);
}

void CheckRank(const PlanProgram& plan, const ActionIndex& actions, int rank, Diagnostics& out) {
  std::vector<Duty> duties = RankDuties(plan, actions, rank).List();
  const v1::Model& model = plan.plan.model();
  const int64_t errors = out.error_count();
  const auto report = [&](const std::string& predicate, const Location& where,
                          std::string_view help) {
    out.Error(Code::kBadDataflow, fmt::format("rank {} {}", rank, predicate))
        .At(where)
        .With({{"rank", rank}})
        .Help(std::string(help));
  };
  for (int index = 0; index < plan.rank(rank).ops_size(); ++index) {
    const Op& op = plan.rank(rank).ops(index);
    if (op.kind() < Op::PROLOGUE || op.kind() == Op::REDUCE_GRADIENTS) continue;
    const auto duty = std::ranges::find_if(duties, [&](const Duty& each) {
      return each.kind == op.kind() && each.index == op.index();
    });
    if (duty != duties.end() && duty->found == ActionIndex::kAbsent) {
      duty->found = index;
    } else if (!out.Flooded(Code::kBadDataflow)) {
      report(fmt::format("has {}{}", ppc::Describe(op, model),
                         duty == duties.end() ? ", in which it has no part" : " twice"),
             plan.Locate(rank, index), "remove it");
    }
  }
  for (const Duty& duty : duties) {
    if (duty.found == ActionIndex::kAbsent) {
      report("lacks " + Describe(duty, model), plan.LocateRank(rank),
             "add it, or compile the model again");
    }
  }
  // A missing or extra operation shifts the others, which would then all look misplaced.
  if (out.error_count() > errors) return;
  for (const Duty& duty : duties) {
    if (duty.found >= duty.earliest && duty.found <= duty.latest) continue;
    report(fmt::format("has {} in the wrong place", Describe(duty, model)),
           plan.Locate(rank, duty.found), duty.rule);
  }
}

}  // namespace

void CheckCollectiveOrder(const PlanProgram& plan, const ActionIndex& actions, Diagnostics& out) {
  for (int rank = 0; rank < plan.rank_count(); ++rank) CheckRank(plan, actions, rank, out);
}

}  // namespace ppc
