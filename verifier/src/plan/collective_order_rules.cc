#include <fmt/format.h>

#include <algorithm>

#include "plan/plan_rules.h"
#include "ppc/schemas/plan.h"

namespace ppc {
namespace {

// A collective that a rank must have, and the places where it may stand.
struct Duty {
  Planned::Purpose purpose;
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
    if (plan_.role == Role::kNorm) return {{Planned::NORM}};
    if (plan_.role == Role::kEvalEnd) return {{Planned::LOSS}};
    AddOpening(Planned::PROLOGUE, "it must come first");
    if (plan_.role == Role::kTrain)
      AddOpening(Planned::WEIGHTS, "it must follow the prologue at once");
    if (plan_.job.NeedsRows(plan_.phase()))
      AddOpening(Planned::ROWS, "it must come before any other work");
    if (plan_.role == Role::kTrain) AddTrainingReductions();
    AddClosingCollectives();
    return std::move(duties_);
  }

 private:
  // These and the closing ones each take two places, since their waits follow at once.
  void AddOpening(Planned::Purpose purpose, std::string_view rule) {
    const auto index = static_cast<int32_t>(2 * duties_.size());
    duties_.push_back({purpose, 0, index, index, rule});
  }

  void AddTrainingReductions() {
    const Job& job = plan_.job;
    int32_t last_forward = ActionIndex::kAbsent;
    std::map<uint32_t, int32_t> last_gradient_of_tie;
    for (int stage = 0; stage < static_cast<int>(plan_.plan.stages.size()); ++stage) {
      const v1::Stage& layers = plan_.plan.stages[stage];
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
          {Planned::TIE, tie, last + 1, INT32_MAX,
           "it must follow the last gradient of each stage that holds the parameter"});
    }
    duties_.push_back(
        {Planned::LOSS, 0, last_forward + 1, INT32_MAX, "it must follow the rank's last forward"});
  }

  void AddClosingCollectives() {
    const size_t first = duties_.size();
    if (plan_.job.NeedsEpilogue(plan_.phase())) duties_.push_back({Planned::EPILOGUE});
    for (uint32_t i = 0; i < plan_.job.collectives.size(); ++i) {
      if (plan_.job.collectives[i].phase == plan_.phase()) duties_.push_back({Planned::TRAINER, i});
    }
    for (size_t i = first; i < duties_.size(); ++i) {
      duties_[i].earliest = duties_[i].latest =
          std::ssize(plan_.rank(rank_).ops) - 2 * static_cast<int32_t>(duties_.size() - i);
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

class RankCheck {
 public:
  RankCheck(const PlanProgram& plan, int rank, Diagnostics& out)
      : plan_(plan), ops_(plan.rank(rank).ops), rank_(rank), out_(out) {}

  void Run(std::vector<Duty> duties) {
    const int64_t errors = out_.error_count();
    FindCollectives(duties);
    for (const Duty& duty : duties) {
      if (duty.found != ActionIndex::kAbsent) continue;
      Report("lacks " + Describe(duty.purpose, duty.index, plan_.plan.model), -1,
             "add it, or compile the model again");
    }
    for (const auto& [collective, start] : under_way_) {
      Report("never waits for " + Words(start), start, "add a COLLECTIVE_WAIT after it");
    }
    // A missing or extra operation shifts the others, which would then all look misplaced.
    if (out_.error_count() > errors) return;
    for (const Duty& duty : duties) {
      if (duty.found >= duty.earliest && duty.found <= duty.latest) continue;
      Report(fmt::format("has {} in the wrong place", Words(duty.found)), duty.found, duty.rule);
    }
  }

 private:
  std::string Words(int index) const { return Describe(ops_[index], plan_.plan); }

  void Report(const std::string& predicate, int index, std::string_view help) {
    if (out_.Flooded(Code::kBadDataflow)) return;
    out_.Error(Code::kBadDataflow, fmt::format("rank {} {}", rank_, predicate))
        .At(index < 0 ? plan_.LocateRank(rank_) : plan_.Locate(rank_, index))
        .With({{"rank", rank_}})
        .Help(std::string(help));
  }

  void FindCollectives(std::vector<Duty>& duties) {
    for (int index = 0; index < std::ssize(ops_); ++index) {
      const Planned* call = plan_.plan.CollectiveOf(ops_[index]);
      if (call == nullptr) continue;
      if (ops_[index].kind == Op::kCollectiveWait) {
        NoteWait(*call, index);
        continue;
      }
      under_way_[ops_[index].index] = index;
      // The rules for dataflow and for shards have the others.
      if (call->purpose() != Planned::GRADIENTS && !MovesShards(call->purpose())) {
        NoteDuty(*call, index, duties);
      }
    }
  }

  void NoteWait(const Planned& call, int index) {
    const auto start = under_way_.extract(ops_[index].index);
    if (!start) {
      Report(fmt::format("has {}, which is not under way", Words(index)), index,
             "move the wait after its collective, or remove it");
    } else if (!Overlaps(call.purpose()) && start.mapped() + 1 != index) {
      Report(fmt::format("has {} too late", Words(index)), index,
             "it must follow its collective at once");
    }
  }

  void NoteDuty(const Planned& call, int index, std::vector<Duty>& duties) {
    const auto duty = std::ranges::find_if(duties, [&](const Duty& each) {
      return each.purpose == call.purpose() && each.index == call.index();
    });
    if (duty == duties.end() || duty->found != ActionIndex::kAbsent) {
      return Report(
          "has " + Words(index) + (duty == duties.end() ? ", in which it has no part" : " twice"),
          index, "remove it");
    }
    duty->found = index;
    const bool spans_world = AxesOf(plan_.plan.groups[call.group()]) == kAllAxes;
    if (call.purpose() == Planned::EPILOGUE &&
        spans_world != plan_.job.EpilogueSpansWorld(plan_.phase(), 1)) {
      Report("has the epilogue in the wrong group", index, "compile the model again");
    }
  }

  const PlanProgram& plan_;
  const std::vector<Op>& ops_;
  int rank_;
  Diagnostics& out_;
  std::map<uint16_t, int> under_way_;  // the start of each collective
};

}  // namespace

void CheckCollectiveOrder(const PlanProgram& plan, const ActionIndex& actions, Diagnostics& out) {
  for (int rank = 0; rank < plan.rank_count(); ++rank) {
    RankCheck(plan, rank, out).Run(RankDuties(plan, actions, rank).List());
  }
}

}  // namespace ppc
