#include <fmt/format.h>

#include <algorithm>

#include "plan/plan_rules.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"
#include "ppc/verifier/explanations.h"

namespace ppc {
namespace {

bool Appears(Planned::Purpose purpose, Role role) {
  if (role == Role::kNorm) return purpose == Planned::NORM;
  if (role == Role::kEvalEnd) return purpose == Planned::LOSS;
  if (role == Role::kTrain) return purpose != Planned::NORM;
  return purpose == Planned::PROLOGUE || purpose == Planned::ROWS || purpose == Planned::EPILOGUE ||
         purpose == Planned::TRAINER || purpose == Planned::GATHER ||
         purpose == Planned::BRIEF_GATHER;
}

bool Appears(const Op& op, const PlanProgram& plan) {
  if (op.kind == Op::kRelease) return plan.is_step() && plan.job.sizes.zero == 3;
  if (op.is_collective()) {
    const Planned* call = plan.plan.CollectiveOf(op);
    if (call != nullptr && MovesShards(call->purpose()) &&
        plan.job.sizes.zero < (call->purpose() == Planned::BRIEF_GATHER ? 3 : 1)) {
      return false;
    }
    return call == nullptr || Appears(call->purpose(), plan.role);
  }
  if (op.is_compute())
    return plan.role == Role::kTrain || (plan.is_step() && op.kind == Op::kForward);
  return plan.is_step() && (op.is_message() || op.kind == Op::kWait);
}

constexpr std::string_view kFieldNames[] = {"stage", "microbatch", "direction", "peer",
                                            "type",  "slot",       "index"};
template <typename Value>
using ByField = std::array<Value, std::size(kFieldNames)>;

// How many values each field can have, where it is used.
ByField<size_t> CountsOf(const RankProgram& rank, const PlanProgram& plan) {
  return {plan.plan.stages.size(),
          static_cast<size_t>(plan.job.sizes.accumulation),
          plan.role == Role::kTrain ? 2U : 1U,
          static_cast<size_t>(plan.job.sizes.pp),
          plan.plan.types.size(),
          rank.slot_bytes.size(),
          plan.plan.collectives.size()};
}

ByField<uint32_t> ValuesOf(const Op& op) {
  return {op.stage, op.microbatch, op.direction, op.peer, op.type, op.slot, op.index};
}

ByField<bool> UsedBy(const Op& op) {
  const bool of_microbatch = op.kind <= Op::kWait;
  return {of_microbatch || op.kind == Op::kRelease,
          of_microbatch,
          op.is_message() || op.kind == Op::kWait,
          op.is_message(),
          op.is_message(),
          op.kind == Op::kRecv,
          op.is_collective()};
}

// Returns what is wrong with the operation, or nothing.
std::string FaultOf(const Op& op, const ByField<size_t>& counts, const PlanProgram& plan) {
  if (!Appears(op, plan)) {
    const bool has_purpose = plan.plan.CollectiveOf(op) != nullptr;
    return fmt::format("{} cannot stand in the {} program",
                       has_purpose ? Describe(op, plan.plan) : "the kind " + KindName(op.kind),
                       plan.name());
  }
  const ByField<uint32_t> values = ValuesOf(op);
  const ByField<bool> used = UsedBy(op);
#pragma GCC unroll 8  // It runs for each of millions of operations.
  for (size_t i = 0; i < values.size(); ++i) {
    if (used[i] && values[i] >= counts[i]) {
      return fmt::format("`{}` is {}{}, but must be below {}", kFieldNames[i], values[i],
                         values[i] == UINT16_MAX ? " or more" : "", counts[i]);
    }
    if (!used[i] && values[i] != 0) {
      return fmt::format("`{}` is set, but {} does not use it", kFieldNames[i], KindName(op.kind));
    }
  }
  return {};
}

// Returns how the stages differ from what the model asks for, or nothing.
std::string DepartureFromModel(const Plan& plan, int64_t pp) {
  const v1::Partition& asked = plan.model.partition();
  const int64_t count = static_cast<int>(plan.stages.size());
  if (asked.stages_per_rank() != 0 && count != asked.stages_per_rank() * pp) {
    return "stages_per_rank";
  }
  if (!asked.layers_per_stage().empty() &&
      !std::ranges::equal(asked.layers_per_stage(), plan.stages, {}, {}, &v1::Stage::layer_count)) {
    return "layers_per_stage";
  }
  for (int stage = 0; stage < count; ++stage) {
    const int64_t rank = plan.stages[stage].rank();
    if (asked.placement() == v1::Partition::LOOPED && rank != stage % pp) return "placement";
    if (asked.placement() == v1::Partition::V &&
        rank != std::min<int64_t>(stage, 2 * pp - 1 - stage)) {
      return "placement";
    }
  }
  return {};
}

}  // namespace

const LayerSpec& PlanProgram::FirstLayer(int stage) const {
  return job.LayerOf(static_cast<int>(plan.stages[stage].first_layer()));
}

const LayerSpec& PlanProgram::LastLayer(int stage) const {
  return job.LayerOf(
      static_cast<int>(plan.stages[stage].first_layer() + plan.stages[stage].layer_count()) - 1);
}

Location PlanProgram::Locate(int rank_index, int op_index) const {
  return source.Find(
      fmt::format("{}.ranks[{}].ops[{}]", name(), rank_index, op_index),
      fmt::format("{} program of rank {}, operation {}", name(), rank_index, op_index));
}

Location PlanProgram::LocateRank(int rank_index) const {
  return source.Find(fmt::format("{}.ranks[{}]", name(), rank_index),
                     fmt::format("{} program of rank {}", name(), rank_index));
}

bool CheckStages(const Plan& plan, const Job& job, const SourceMap& source,
                 const SourceMap& model_source, Diagnostics& out) {
  const auto fail = [&](Code code, int stage, std::string message, std::string help) {
    out.Error(code, std::move(message))
        .At(stage < 0
                ? source.Find("stages", "stages")
                : source.Find(fmt::format("stages[{}]", stage), fmt::format("stage {}", stage)))
        .Help(std::move(help));
    return false;
  };
  if (static_cast<int>(plan.stages.size()) > limits::kStages ||
      static_cast<int>(plan.stages.size()) * job.sizes.accumulation > limits::kStageMicrobatches) {
    return fail(
        Code::kBadInput, -1,
        fmt::format("the plan is past the limit of {} stages, or of {} stages times microbatches",
                    Grouped(limits::kStages), Grouped(limits::kStageMicrobatches)),
        "use fewer stages or microbatches");
  }
  int64_t covered = 0;
  std::vector<bool> has_stage(job.sizes.pp);
  const std::string cover = "list the stages in order, so that they cover each layer once";
  for (int i = 0; i < static_cast<int>(plan.stages.size()); ++i) {
    const v1::Stage& stage = plan.stages[i];
    if (stage.first_layer() != covered) {
      return fail(Code::kBadPartition, i,
                  fmt::format("stage {} starts at layer {}, not at layer {}", i,
                              stage.first_layer(), covered),
                  cover);
    }
    if (stage.layer_count() == 0) {
      return fail(Code::kBadPartition, i, fmt::format("stage {} has no layers", i), cover);
    }
    if (stage.rank() >= job.sizes.pp) {
      return fail(Code::kBadPartition, i,
                  fmt::format("stage {} is on rank {}, but the pipeline has {}", i, stage.rank(),
                              Count(job.sizes.pp, "rank")),
                  "ranks count from 0");
    }
    covered += stage.layer_count();
    has_stage[stage.rank()] = true;
  }
  if (covered != job.copy_count()) {
    return fail(Code::kBadPartition, -1,
                fmt::format("the stages cover {}, but the model has {}", Count(covered, "layer"),
                            job.copy_count()),
                cover);
  }
  if (const auto idle = std::find(has_stage.begin(), has_stage.end(), false);
      idle != has_stage.end()) {
    return fail(Code::kBadPartition, -1,
                fmt::format("pipeline rank {} has no stage", idle - has_stage.begin()),
                "give every rank a stage");
  }
  const std::string departure = DepartureFromModel(plan, job.sizes.pp);
  if (departure.empty()) return true;
  out.Error(Code::kBadPartition,
            fmt::format("the plan's stages do not follow partition.{}", departure))
      .At(model_source.Find("partition", "partition"))
      .Help("compile the model again");
  return false;
}

bool CheckReferences(const PlanProgram& plan, Diagnostics& out) {
  const int64_t errors = out.error_count();
  const int64_t wanted = plan.phase() == Phase::kEval && !plan.job.eval ? 0 : plan.job.sizes.pp;
  if (plan.rank_count() != wanted) {
    out.Error(Code::kWorldSizeMismatch,
              fmt::format("the {} program has lists for {}, but the model needs {}", plan.name(),
                          Count(plan.rank_count(), "pipeline rank"), wanted))
        .At(plan.source.Find(plan.name(), plan.name() + " program"))
        .Help("compile the model again");
    return false;
  }
  for (int rank = 0; rank < plan.rank_count(); ++rank) {
    const RankProgram& list = plan.rank(rank);
    const ByField<size_t> counts = CountsOf(list, plan);
    for (int index = 0; index < std::ssize(list.ops); ++index) {
      std::string fault = FaultOf(list.ops[index], counts, plan);
      if (fault.empty() || out.Flooded(Code::kBadInput)) continue;
      out.Error(Code::kBadInput, std::move(fault))
          .At(plan.Locate(rank, index))
          .Help("correct the operation, or compile the model again");
    }
    if (!plan.is_step() && !list.slot_bytes.empty()) {
      out.Error(Code::kBadInput,
                fmt::format("the {} program has slots, but receives nothing", plan.name()))
          .At(plan.LocateRank(rank))
          .Help("remove them");
    }
  }
  return out.error_count() == errors;
}

constexpr Explanation about::kBadPartition = {
    "The stages do not cover the layers, or do not suit the schedule",
    "Every layer, counting repeats, must be in exactly one stage; every stage needs a layer, and "
    "every rank a stage. Most schedules also fix the placement and the number of stages on a "
    "rank. Leave the partition unset to get the split whose slowest stage is fastest.",
    R"(# The model has 2 layers.
partition { layers_per_stage: [1, 2] })",
    "partition { layers_per_stage: [1, 1] }"};

}  // namespace ppc
