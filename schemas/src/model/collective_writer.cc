#include "ppc/schemas/collective_writer.h"

#include <utility>

namespace ppc {

CollectiveWriter::CollectiveWriter(const Job& job, Plan& plan) : job_(job), plan_(plan) {
  for (const Group group : job.LayerGroups()) GroupIndex(AxesOf(group));
  GroupIndex(kPipelineAxis);
}

uint32_t CollectiveWriter::GroupIndex(Axes axes, const std::vector<int>& pipeline_ranks) {
  const auto [entry, is_new] = groups_.try_emplace({axes, pipeline_ranks}, plan_.groups.size());
  if (!is_new) return entry->second;
  v1::RankGroup& group = plan_.groups.emplace_back();
  if ((axes & kPipelineAxis) != 0) group.add_axes(v1::RankGroup::PIPELINE);
  if ((axes & kDataAxis) != 0) {
    group.add_axes((axes & kDataAxis) == kExpertAxis ? v1::RankGroup::EXPERT : v1::RankGroup::DATA);
  }
  if ((axes & kContextAxis) != 0) group.add_axes(v1::RankGroup::CONTEXT);
  if ((axes & kTensorAxis) != 0) group.add_axes(v1::RankGroup::TENSOR);
  group.mutable_pipeline_ranks()->Add(pipeline_ranks.begin(), pipeline_ranks.end());
  return entry->second;
}

Planned CollectiveWriter::Describe(Phase phase, Planned::Purpose purpose, int index) {
  Planned call;
  call.set_purpose(purpose);
  call.set_index(index);
  const auto set = [&](v1::Collective::Kind kind, uint32_t group) {
    call.set_kind(kind);
    call.set_group(group);
    return call;
  };
  switch (purpose) {
    case Planned::PROLOGUE:
      return set(v1::Collective::ALL_REDUCE, GroupIndex(kReplicaAxes));
    case Planned::WEIGHTS:
    case Planned::ROWS:
      return set(v1::Collective::ALL_GATHER, GroupIndex(kDataAxis));
    case Planned::GRADIENTS:
      return set(v1::Collective::ALL_REDUCE, GroupIndex(kDataAxis | kContextAxis));
    case Planned::TIE:
      *call.mutable_type() = plan_.model.ties(index).parameter();
      return set(v1::Collective::ALL_REDUCE,
                 GroupIndex(kPipelineAxis | kDataAxis | kContextAxis,
                            plan_.Holders(job_, job_.ties[index].layers)));
    case Planned::EPILOGUE:
      return set(v1::Collective::ALL_GATHER,
                 GroupIndex(job_.EpilogueSpansWorld(phase, 1) ? kAllAxes : kReplicaAxes));
    case Planned::TRAINER: {
      const v1::Collective& declared = plan_.model.collectives(index);
      if (declared.has_tensor()) *call.mutable_type() = declared.tensor();
      return set(declared.kind(), GroupIndex(AxesOf(job_.collectives[index].group)));
    }
    default:
      return set(v1::Collective::ALL_REDUCE, GroupIndex(kAllAxes));
  }
}

void CollectiveWriter::Add(Phase phase, Planned::Purpose purpose, int index, std::vector<Op>& ops) {
  const auto [entry, is_new] =
      collectives_.try_emplace({phase, purpose, index}, plan_.collectives.size());
  if (is_new) plan_.collectives.push_back(Describe(phase, purpose, index));
  if (purpose == Planned::EPILOGUE || purpose == Planned::TRAINER) WaitForAll(ops);
  ops.push_back({.kind = Op::kCollective, .index = entry->second});
  if (Overlaps(purpose)) return under_way_.push_back(entry->second);
  ops.push_back({.kind = Op::kCollectiveWait, .index = entry->second});
}

void CollectiveWriter::WaitForAll(std::vector<Op>& ops) {
  for (const uint16_t index : std::exchange(under_way_, {})) {
    ops.push_back({.kind = Op::kCollectiveWait, .index = index});
  }
}

}  // namespace ppc
