#include "layer_calls.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "verifier/core/explorer.h"

namespace ppc::test {
namespace {

class ScriptWriter {
 public:
  ScriptWriter(const Plan& plan, int64_t k) : plan_(plan), k_(k) {
    Diagnostics ignored;
    job_ = AnalyzeModel(plan.model, SourceMap(), ignored).value();
  }

  Script Write() {
    Script script{std::vector<std::vector<Statement>>(job_.sizes.world()), {{}}};
    for (int rank = 0; rank < job_.sizes.world(); ++rank) {
      Position at = job_.sizes.PositionOf(rank);
      for (const Op& op : plan_.program(Role::kTrain)[at.pp_rank].ops) {
        if (op.is_compute()) AddStage(op, rank, script);
        if (!op.is_message()) continue;
        at.pp_rank = op.peer;
        const Call call{op.kind == Op::kSend ? Call::kSend : Call::kRecv,
                        static_cast<int>(job_.sizes.RankOf(at))};
        script.ranks[rank].push_back({Statement::kPost, 0, {call}});
      }
    }
    return script;
  }

 private:
  void AddStage(const Op& op, int rank, Script& script) {
    const v1::Stage& stage = plan_.stages[op.stage];
    const int first = static_cast<int>(stage.first_layer());
    const int count = static_cast<int>(stage.layer_count());
    for (int i = 0; i < count; ++i) {
      if (op.kind == Op::kForward) {
        AddPass(first + i, Pass::kForward, rank, script);
        continue;
      }
      AddPass(first + count - 1 - i, Pass::kBackwardInput, rank, script);
      AddPass(first + count - 1 - i, Pass::kBackwardWeight, rank, script);
    }
  }

  void AddPass(int copy, Pass pass, int rank, Script& script) {
    const Lookup values = [&](const std::string& name, std::optional<int64_t>) {
      return name == "k" ? k_ : name == "b" ? 1 : job_.sizes.PositionValue(name, rank);
    };
    for (const CollectiveSpec& spec : job_.LayerOf(copy).collectives) {
      if (spec.pass != pass || Evaluate(spec.when, values) == 0) continue;
      const std::vector<int> members = Members(spec.group, rank);
      const auto [entry, is_new] = groups_.try_emplace({spec.group, members}, groups_.size() + 1);
      if (is_new) script.members.push_back(members);
      std::string label =
          fmt::format("{} {} {}", copy, static_cast<int>(pass), static_cast<int>(spec.kind));
      if (spec.tensor) {
        TensorType shared = *spec.tensor;
        shared.requires_grad = false;
        if (spec.kind == CollectiveKind::kAllToAll) shared.shape[0] = 0;
        label += shared.ToString(values);
      }
      script.ranks[rank].push_back(
          {Statement::kPost, entry->second, {{Call::kCollective, 0, label}}});
    }
  }

  std::vector<int> Members(Group group, int rank) const {
    const Position own = job_.sizes.PositionOf(rank);
    std::vector<int> members;
    for (int other = 0; other < job_.sizes.world(); ++other) {
      const Position at = job_.sizes.PositionOf(other);
      const bool near = at.dp_rank / job_.sizes.ep == own.dp_rank / job_.sizes.ep;
      const bool differs = (at.pp_rank != own.pp_rank && group != Group::kPipeline) ||
                           (at.dp_rank != own.dp_rank && group != Group::kData &&
                            (group != Group::kExpert || !near)) ||
                           (at.cp_rank != own.cp_rank && group != Group::kContext) ||
                           (at.tp_rank != own.tp_rank && group != Group::kTensor);
      if (group == Group::kWorld || !differs) members.push_back(other);
    }
    return members;
  }

  const Plan& plan_;
  int64_t k_;
  Job job_;
  std::map<std::pair<Group, std::vector<int>>, int> groups_;
};

}  // namespace

bool LayersCanHang(const Plan& plan, int64_t k) {
  return CanHang(ScriptWriter(plan, k).Write(), Transport::kStrict);
}

}  // namespace ppc::test
