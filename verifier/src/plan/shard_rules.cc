// Under Cluster.zero, a stage must compute only on whole and current weights, and each of its
// gradients must reach its shard before that is summed over the copies.
#include <fmt/format.h>

#include <map>
#include <optional>

#include "plan/plan_rules.h"

namespace ppc {
namespace {

// A gather or a scatter between its start and its wait.
struct Move {
  Planned::Purpose purpose;
  bool has_computed = false;
};

struct StageState {
  std::optional<Move> gather;
  std::optional<Move> scatter;
  bool is_whole = false;
  bool has_whole_gradients = false;
  int scatters = 0;
  int backwards = 0;
};

class ShardCheck {
 public:
  ShardCheck(const PlanProgram& plan, int rank, Diagnostics& out)
      : plan_(plan), ops_(plan.rank(rank).ops), rank_(rank), out_(out) {
    for (size_t i = 0; i < plan.plan.stages.size(); ++i) {
      if (static_cast<int>(plan.plan.stages[i].rank()) == rank) stages_[i];
    }
  }

  // Later faults would only follow from the first.
  void Run() {
    for (; index_ < std::ssize(ops_); ++index_) {
      if (!Follow(ops_[index_])) return;
    }
    for (const auto& [index, stage] : stages_) {
      if (stage.is_whole && plan_.job.sizes.zero == 3) {
        Report(fmt::format("never releases the weights of stage {}", index),
               "add a RELEASE after the stage's last compute");
      } else if (stage.scatters > 1 && stage.scatters < stage.backwards) {
        Report(fmt::format("scatters the gradients of stage {} after only some of its backward "
                           "passes",
                           index),
               "give each of them a SCATTER, or only the last");
      }
    }
  }

 private:
  bool Report(const std::string& predicate, std::string help) {
    if (out_.Flooded(Code::kBadDataflow)) return false;
    out_.Error(Code::kBadDataflow, fmt::format("rank {} {}", rank_, predicate))
        .At(index_ < std::ssize(ops_) ? plan_.Locate(rank_, index_) : plan_.LocateRank(rank_))
        .With({{"rank", rank_}})
        .Help(std::move(help));
    return false;
  }

  bool Refuse(std::string_view when, std::string help) {
    return Report(fmt::format("has {} {}", Describe(ops_[index_], plan_.plan), when),
                  std::move(help));
  }

  // These return whether there is no fault.
  bool Follow(const Op& op) {
    const Planned* call = plan_.plan.CollectiveOf(op);
    if (call != nullptr && !MovesShards(call->purpose())) {
      return op.kind == Op::kCollectiveWait || Reduce(*call);
    }
    if (call == nullptr && !op.is_compute() && op.kind != Op::kRelease) return true;
    const auto found = stages_.find(call != nullptr ? call->index() : op.stage);
    if (found == stages_.end()) return Refuse("but does not hold that stage", "remove it");
    StageState& stage = found->second;
    if (op.is_compute()) return Compute(op, stage);
    if (call != nullptr) {
      return op.kind == Op::kCollective ? Start(call->purpose(), stage)
                                        : End(call->purpose(), stage);
    }
    return std::exchange(stage.is_whole, false) ||
           Refuse("while they are not whole", "move it after the wait for a GATHER, or remove it");
  }

  bool Start(Planned::Purpose purpose, StageState& stage) {
    std::optional<Move>& move = purpose == Planned::SCATTER ? stage.scatter : stage.gather;
    if (move) return Refuse("while another is under way", "wait for that one first");
    if (purpose != Planned::SCATTER && stage.is_whole) {
      return Refuse("while they are whole", "remove it");
    }
    move = {purpose};
    return true;
  }

  bool End(Planned::Purpose purpose, StageState& stage) {
    const std::optional<Move> move =
        std::exchange(purpose == Planned::SCATTER ? stage.scatter : stage.gather, std::nullopt);
    if (!move || !move->has_computed) {
      return Refuse("before the compute that it goes along with", "move the wait after that");
    }
    stage.is_whole |= purpose == Planned::GATHER;
    return true;
  }

  bool Compute(const Op& op, StageState& stage) {
    if (!stage.is_whole && (!stage.gather || std::exchange(stage.gather->has_computed, true))) {
      return Refuse("without its whole weights",
                    "put a gather of the stage around it, or a GATHER around an earlier compute");
    }
    stage.backwards += op.ends_backward() ? 1 : 0;
    stage.has_whole_gradients |= op.kind != Op::kForward;
    if (!stage.scatter || std::exchange(stage.scatter->has_computed, true)) return true;
    stage.has_whole_gradients = false;
    ++stage.scatters;
    return op.ends_backward() ||
           Refuse("within a SCATTER", "start that just before a BACKWARD or BACKWARD_WEIGHT");
  }

  bool Reduce(const Planned& call) {
    for (const auto& [index, stage] : stages_) {
      const v1::Stage& layers = plan_.plan.stages[index];
      const bool sums_it = call.purpose() == Planned::TIE
                               ? plan_.job.Holds(plan_.job.ties[call.index()],
                                                 static_cast<int>(layers.first_layer()),
                                                 static_cast<int>(layers.layer_count()))
                               : call.purpose() == Planned::GRADIENTS && call.index() == index;
      if (sums_it && (stage.has_whole_gradients || stage.scatter)) {
        return Refuse(
            fmt::format("before all gradients of stage {} have reached their shards", index),
            "put a SCATTER around the stage's last backward, and wait for it first");
      }
    }
    return true;
  }

  const PlanProgram& plan_;
  const std::vector<Op>& ops_;
  int rank_;
  Diagnostics& out_;
  int index_ = 0;
  std::map<size_t, StageState> stages_;
};

}  // namespace

void CheckShards(const PlanProgram& plan, Diagnostics& out) {
  for (int rank = 0; plan.job.sizes.zero > 0 && rank < plan.rank_count(); ++rank) {
    ShardCheck(plan, rank, out).Run();
  }
}

}  // namespace ppc
