#include "ppc/schemas/plan.h"

#include <fmt/format.h>

#include <set>

#include "ppc/schemas/text.h"

namespace ppc {

std::string RoleName(Role role) {
  constexpr const char* kNames[] = {"train", "norm", "eval", "eval_end"};
  return kNames[static_cast<int>(role)];
}

size_t Plan::IndexCount(const Job& job, Planned::Purpose purpose) const {
  if (purpose == Planned::GRADIENTS || MovesShards(purpose)) return stages.size();
  if (purpose == Planned::TIE) return job.ties.size();
  return purpose == Planned::TRAINER ? job.collectives.size() : 1;
}

std::optional<size_t> Plan::FindGroup(Group wanted) const {
  for (size_t i = 0; i < groups.size(); ++i) {
    const bool is_whole = groups[i].pipeline_ranks().empty() && groups[i].replica_count() == 0;
    if (AxesOf(groups[i]) == AxesOf(wanted) && is_whole) return i;
  }
  return std::nullopt;
}

std::vector<int> Plan::Holders(const Job& job, std::span<const int> layers) const {
  std::set<int> ranks;
  for (const v1::Stage& stage : stages) {
    const int64_t first = stage.first_layer();
    for (const int index : layers) {
      const LayerSpec& layer = job.layers[index];
      if (layer.first_copy < first + stage.layer_count() &&
          first < layer.first_copy + layer.repeat) {
        ranks.insert(static_cast<int>(stage.rank()));
      }
    }
  }
  return {ranks.begin(), ranks.end()};
}

Axes AxesOf(const v1::RankGroup& group) {
  constexpr Axes kAxes[] = {kPipelineAxis, kDataAxis, kExpertAxis, kContextAxis, kTensorAxis};
  Axes axes = 0;
  for (const int axis : group.axes()) axes |= kAxes[axis];
  return axes;
}

Replicas ReplicasOf(const v1::RankGroup& group, const Sizes& sizes) {
  if (group.replica_count() == 0) return {1, sizes.dp};
  return {group.replica_stride(), group.replica_count()};
}

std::string KindName(Op::Kind kind) {
  return v1::Op::Kind_IsValid(kind) ? std::string(v1::Op::Kind_Name(int{kind}))
                                    : std::to_string(kind);
}

std::string Describe(const Op& op, const Plan& plan) {
  if (const std::optional<Action> action = ActionOf(op, plan)) return Describe(*action);
  if (op.kind == Op::kWait) return "the wait for " + Describe(SendEndedBy(op));
  if (op.kind == Op::kRelease) return fmt::format("the release of stage {}'s weights", op.stage);
  const Planned* call = plan.CollectiveOf(op);
  if (call == nullptr) return "an operation of no known kind";
  return (op.kind == Op::kCollectiveWait ? "the wait for " : "") +
         Describe(call->purpose(), call->index(), plan.model);
}

std::string Describe(Planned::Purpose purpose, uint32_t index, const v1::Model& model) {
  switch (purpose) {
    case Planned::PROLOGUE:
      return "the prologue";
    case Planned::WEIGHTS:
      return "the sum of the loss weights";
    case Planned::ROWS:
      return "the comparison of the replicas' rows";
    case Planned::GRADIENTS:
      return Describe(Action{ActionKind::kReduceGradients, static_cast<int32_t>(index), 0});
    case Planned::TIE:
      return fmt::format("the reduction of tie {}", index);
    case Planned::LOSS:
      return "the loss reduction";
    case Planned::NORM:
      return "the norm reduction";
    case Planned::EPILOGUE:
      return "the epilogue";
    case Planned::GATHER:
      return fmt::format("the gather of stage {}'s weights", index);
    case Planned::BRIEF_GATHER:
      return fmt::format("the brief gather of stage {}'s weights", index);
    case Planned::SCATTER:
      return fmt::format("the reduce-scatter of stage {}'s gradients", index);
    case Planned::TRAINER: {
      const bool listed = index < static_cast<uint32_t>(model.collectives_size());
      const std::string name = listed ? model.collectives(static_cast<int>(index)).name() : "";
      return "the collective " + Quoted(name.empty() ? fmt::format("#{}", index) : name);
    }
    default:
      return "a collective of no known purpose";
  }
}

}  // namespace ppc
