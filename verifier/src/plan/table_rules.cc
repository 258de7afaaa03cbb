// A collective in the wrong group would sum a gradient over the wrong ranks, without any error.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "plan/plan_rules.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

using Kind = v1::Collective;

// What a purpose calls for.
struct Needs {
  Kind::Kind kind = Kind::ALL_REDUCE;
  Axes axes = kAllAxes;
  std::vector<int> pipeline_ranks = {};
  const v1::Tensor* type = &v1::Tensor::default_instance();
  Replicas (Sizes::*replicas)(bool expert) const = nullptr;  // Null stands for all.
};

// An epilogue's group depends on its program, so CheckCollectiveOrder looks at that.
Needs NeedsOf(const Planned& call, const Plan& plan, const Job& job) {
  const int index = static_cast<int>(call.index());
  switch (call.purpose()) {
    case Planned::PROLOGUE:
      return {.axes = kReplicaAxes};
    case Planned::WEIGHTS:
    case Planned::ROWS:
      return {Kind::ALL_GATHER, kDataAxis};
    case Planned::GRADIENTS:
      return {.axes = kDataAxis | kContextAxis, .replicas = &Sizes::CopiedOver};
    case Planned::GATHER:
    case Planned::BRIEF_GATHER:
      return {.kind = Kind::ALL_GATHER, .axes = kDataAxis, .replicas = &Sizes::ShardedOver};
    case Planned::SCATTER:
      return {.kind = Kind::REDUCE_SCATTER, .axes = kDataAxis, .replicas = &Sizes::ShardedOver};
    case Planned::TIE:
      return {Kind::ALL_REDUCE, kAllAxes & ~kTensorAxis, plan.Holders(job, job.ties[index].layers),
              &plan.model.ties(index).parameter(), &Sizes::CopiedOver};
    case Planned::EPILOGUE:
      return {Kind::ALL_GATHER,
              AxesOf(plan.groups[call.group()]) == kAllAxes ? kAllAxes : kReplicaAxes};
    case Planned::TRAINER:
      return {plan.model.collectives(index).kind(),
              AxesOf(job.collectives[index].group),
              {},
              &plan.model.collectives(index).tensor()};
    default:
      return {};
  }
}

std::string AxesText(Axes axes) {
  std::vector<std::string> names;
  for (const Group group : {Group::kPipeline, Group::kData, Group::kContext, Group::kTensor}) {
    if ((axes & AxesOf(group)) == AxesOf(group)) names.push_back(GroupName(group));
  }
  return names.empty() ? GroupName(Group::kExpert) : JoinWords(names, "and");
}

// Returns the group that is needed, or nothing if `group` is that.
std::string NeededGroup(const v1::RankGroup& group, const Needs& needs, const Sizes& sizes,
                        bool expert) {
  const Replicas all{1, sizes.dp};
  const Replicas replicas = needs.replicas != nullptr ? (sizes.*needs.replicas)(expert) : all;
  if (AxesOf(group) == needs.axes && ReplicasOf(group, sizes) == replicas &&
      std::ranges::equal(group.pipeline_ranks(), needs.pipeline_ranks, std::equal_to<int64_t>())) {
    return "";
  }
  return fmt::format(
      "it needs one along {}{}{}", AxesText(needs.axes),
      needs.pipeline_ranks.empty()
          ? ""
          : fmt::format(", on the pipeline ranks {}", fmt::join(needs.pipeline_ranks, ", ")),
      replicas == all ? ""
                      : fmt::format(", with replica_count {} and replica_stride {}", replicas.count,
                                    replicas.stride));
}

// Returns the field that does not suit the purpose, with what it should be; or nothing.
std::string WrongField(const Planned& call, const Plan& plan, const Job& job) {
  const Needs needs = NeedsOf(call, plan, job);
  if (call.kind() != needs.kind)
    return fmt::format("kind: it must be {}", Kind::Kind_Name(needs.kind));
  std::string needed = NeededGroup(plan.groups[call.group()], needs, job.sizes, /*expert=*/false);
  if (!needed.empty()) return "group: " + needed;
  const bool of_stage = call.purpose() == Planned::GRADIENTS || MovesShards(call.purpose());
  if (call.has_expert_group() != (of_stage && job.has_experts)) {
    return "expert_group: it must be set just where a stage's parameters move, if there are "
           "experts";
  }
  if (call.has_expert_group()) {
    needed = NeededGroup(plan.groups[call.expert_group()], needs, job.sizes, /*expert=*/true);
    if (!needed.empty()) return "expert_group: " + needed;
  }
  return call.type().SerializeAsString() == needs.type->SerializeAsString()
             ? ""
             : "type: it must be as in the model, and unset where that has none";
}

class TableCheck {
 public:
  TableCheck(const Plan& plan, const Job& job, const SourceMap& source, Diagnostics& out)
      : plan_(plan), job_(job), source_(source), out_(out) {}

  bool Run() {
    const int64_t errors = out_.error_count();
    if (std::ssize(plan_.groups) > 2 * limits::kDeclarations ||
        plan_.collectives.size() >= UINT16_MAX) {
      Report(Code::kBadInput, "groups", 0,
             "the plan is past the limit of its groups or collectives");
      return false;
    }
    for (size_t i = 0; i < plan_.groups.size(); ++i) CheckGroup(i);
    if (out_.error_count() > errors) return false;
    RequireGroup(Group::kPipeline, "its messages");
    for (const Group group : job_.LayerGroups()) RequireGroup(group, "its layers");
    for (size_t i = 0; i < plan_.collectives.size(); ++i) CheckCollective(i);
    return out_.error_count() == errors;
  }

 private:
  void Report(Code code, std::string_view table, size_t index, std::string message) {
    if (out_.Flooded(code)) return;
    const std::string path = fmt::format("{}[{}]", table, index);
    out_.Error(code, std::move(message))
        .At(source_.Find(path, path))
        .Help("correct it, or compile the model again");
  }

  void CheckGroup(size_t index) {
    const v1::RankGroup& group = plan_.groups[index];
    const auto& ranks = group.pipeline_ranks();
    if (!std::ranges::all_of(group.axes(),
                             [](int axis) { return v1::RankGroup::Axis_IsValid(axis); })) {
      Report(Code::kBadInput, "groups", index,
             "the group has an axis that is none of the known ones");
    } else if (!ranks.empty() &&
               ((AxesOf(group) & kPipelineAxis) == 0 || *ranks.rbegin() >= job_.sizes.pp ||
                std::ranges::adjacent_find(ranks, std::greater_equal()) != ranks.end())) {
      Report(
          Code::kBadInput, "groups", index,
          "`pipeline_ranks` needs the PIPELINE axis, and ranks of the pipeline in ascending order");
    } else if (!ReplicasFit(group)) {
      Report(Code::kBadInput, "groups", index,
             "`replica_count` and `replica_stride` need each other and the DATA axis, and their "
             "product must divide it");
    }
  }

  bool ReplicasFit(const v1::RankGroup& group) const {
    if (group.replica_count() == 0 && group.replica_stride() == 0) return true;
    const uint64_t span = uint64_t{group.replica_count()} * group.replica_stride();
    return (AxesOf(group) & kDataAxis) == kDataAxis && span > 0 &&
           static_cast<uint64_t>(job_.sizes.dp) % span == 0;
  }

  void RequireGroup(Group wanted, std::string_view user) {
    if (plan_.FindGroup(wanted)) return;
    Report(Code::kBadInput, "groups", 0,
           fmt::format("the plan lists no {} group for {}", GroupName(wanted), user));
  }

  void CheckCollective(size_t index) {
    const Planned& call = plan_.collectives[index];
    const Planned::Purpose purpose = call.purpose();
    if (!Planned::Purpose_IsValid(purpose) || purpose == Planned::PURPOSE_UNSET ||
        call.index() >= plan_.IndexCount(job_, purpose) ||
        std::max(call.group(), call.expert_group()) >= plan_.groups.size()) {
      Report(Code::kBadInput, "collectives", index,
             "the collective's purpose, index or group refers to nothing");
    } else if (const std::string field = WrongField(call, plan_, job_); !field.empty()) {
      Report(
          Code::kBadDataflow, "collectives", index,
          fmt::format("{} has the wrong {}", Describe(purpose, call.index(), plan_.model), field));
    }
  }

  const Plan& plan_;
  const Job& job_;
  const SourceMap& source_;
  Diagnostics& out_;
};

}  // namespace

bool CheckTables(const Plan& plan, const Job& job, const SourceMap& source, Diagnostics& out) {
  return TableCheck(plan, job, source, out).Run();
}

}  // namespace ppc
