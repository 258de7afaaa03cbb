#include "ppc/schemas/collective_writer.h"

#include <utility>

namespace ppc {

CollectiveWriter::CollectiveWriter(const Job& job, Plan& plan) : job_(job), plan_(plan) {
  for (const Group group : job.LayerGroups()) GroupIndex(AxesOf(group));
  GroupIndex(kPipelineAxis);
}

uint32_t CollectiveWriter::GroupIndex(Axes axes, const std::vector<int>& pipeline_ranks,
                                      std::optional<Replicas> replicas) {
  v1::RankGroup group;
  if ((axes & kPipelineAxis) != 0) group.add_axes(v1::RankGroup::PIPELINE);
  if ((axes & kDataAxis) != 0) {
    group.add_axes((axes & kDataAxis) == kExpertAxis ? v1::RankGroup::EXPERT : v1::RankGroup::DATA);
  }
  if ((axes & kContextAxis) != 0) group.add_axes(v1::RankGroup::CONTEXT);
  if ((axes & kTensorAxis) != 0) group.add_axes(v1::RankGroup::TENSOR);
  group.mutable_pipeline_ranks()->Add(pipeline_ranks.begin(), pipeline_ranks.end());
  if (replicas && replicas->count < job_.sizes.dp) {
    group.set_replica_count(replicas->count);
    group.set_replica_stride(replicas->stride);
  }
  const auto [entry, is_new] = groups_.try_emplace(group.SerializeAsString(), plan_.groups.size());
  if (is_new) plan_.groups.push_back(group);
  return entry->second;
}

Planned CollectiveWriter::Describe(Phase phase, Planned::Purpose purpose, int index) {
  Planned call;
  call.set_purpose(purpose);
  call.set_index(index);
  const auto set = [&](v1::Collective::Kind kind, uint32_t group) {
    call.set_kind(kind);
    call.set_group(group);
    call.set_stream(group == GroupIndex(kPipelineAxis) ? 0 : group + 1);
    return call;
  };
  const auto of_stage = [&](v1::Collective::Kind kind, Axes axes, auto over) {
    const auto group = [&](bool expert) {
      return GroupIndex(axes, {}, (job_.sizes.*over)(expert));
    };
    if (job_.has_experts) call.set_expert_group(group(/*expert=*/true));
    return set(kind, group(/*expert=*/false));
  };
  switch (purpose) {
    case Planned::PROLOGUE:
      return set(v1::Collective::ALL_REDUCE, GroupIndex(kReplicaAxes));
    case Planned::WEIGHTS:
    case Planned::ROWS:
      return set(v1::Collective::ALL_GATHER, GroupIndex(kDataAxis));
    case Planned::GRADIENTS:
      return of_stage(v1::Collective::ALL_REDUCE, kDataAxis | kContextAxis, &Sizes::CopiedOver);
    case Planned::GATHER:
    case Planned::BRIEF_GATHER:
      return of_stage(v1::Collective::ALL_GATHER, kDataAxis, &Sizes::ShardedOver);
    case Planned::SCATTER:
      return of_stage(v1::Collective::REDUCE_SCATTER, kDataAxis, &Sizes::ShardedOver);
    case Planned::TIE:
      *call.mutable_type() = plan_.model.ties(index).parameter();
      return set(v1::Collective::ALL_REDUCE,
                 GroupIndex(kPipelineAxis | kDataAxis | kContextAxis,
                            plan_.Holders(job_, job_.ties[index].layers),
                            job_.sizes.CopiedOver(/*expert=*/false)));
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

void CollectiveWriter::WaitFor(Phase phase, Planned::Purpose purpose, int index,
                               std::vector<Op>& ops) {
  const uint16_t collective = collectives_.at({phase, purpose, index});
  std::erase(under_way_, collective);
  ops.push_back({.kind = Op::kCollectiveWait, .index = collective});
}

void CollectiveWriter::WaitForAll(std::vector<Op>& ops) {
  for (const uint16_t index : std::exchange(under_way_, {})) {
    ops.push_back({.kind = Op::kCollectiveWait, .index = index});
  }
}

}  // namespace ppc
