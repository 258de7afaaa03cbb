#include <fmt/format.h>

#include <algorithm>

#include "plan/plan_rules.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

using Op = v1::Op;

bool Appears(Op::Kind kind, Role role) {
  if (role == Role::kNorm) return kind == Op::REDUCE_NORM;
  if (role == Role::kEvalEnd) return kind == Op::REDUCE_LOSS;
  if (role == Role::kTrain) {
    return Op::Kind_IsValid(kind) && kind != Op::KIND_UNSET && kind != Op::REDUCE_NORM;
  }
  return kind == Op::FORWARD || kind == Op::SEND || kind == Op::RECV || kind == Op::WAIT ||
         kind == Op::PROLOGUE || kind == Op::EPILOGUE || kind == Op::COLLECTIVE;
}

// Returns what is wrong with the operation's fields, or nothing.
std::string FaultOf(const Op& op, const v1::RankProgram& rank, const PlanProgram& plan) {
  const Op::Kind kind = op.kind();
  if (!Appears(kind, plan.role)) {
    return fmt::format(
        "the kind {} cannot stand in the {} program",
        Op::Kind_IsValid(kind) ? std::string(Op::Kind_Name(kind)) : std::to_string(kind),
        plan.name());
  }
  const bool of_microbatch = kind <= Op::WAIT;
  const bool is_message = kind == Op::SEND || kind == Op::RECV;
  struct Field {
    std::string_view name;
    uint32_t value;
    bool used;
    int64_t count;
  };
  const Field fields[] = {
      {"stage", op.stage(), of_microbatch || kind == Op::REDUCE_GRADIENTS, plan.plan.stages_size()},
      {"microbatch", op.microbatch(), of_microbatch, plan.job.sizes.accumulation},
      {"direction", static_cast<uint32_t>(op.direction()), is_message || kind == Op::WAIT,
       plan.role == Role::kTrain ? 2 : 1},
      {"peer", op.peer(), is_message, plan.job.sizes.pp},
      {"type", op.type(), is_message, plan.plan.types_size()},
      {"slot", op.slot(), kind == Op::RECV, rank.slot_bytes_size()},
      {"index", op.index(), kind == Op::REDUCE_TIE || kind == Op::COLLECTIVE,
       kind == Op::REDUCE_TIE ? std::ssize(plan.job.ties) : std::ssize(plan.job.collectives)},
  };
  for (const Field& field : fields) {
    if (field.used && field.value >= field.count) {
      return fmt::format("`{}` is {}, but must be below {}", field.name, field.value, field.count);
    }
    if (!field.used && field.value != 0) {
      return fmt::format("`{}` is set, but {} does not use it", field.name,
                         std::string(Op::Kind_Name(kind)));
    }
  }
  return {};
}

// Returns how the stages differ from what the model asks for, or nothing.
std::string DepartureFromModel(const v1::Plan& plan, int64_t pp) {
  const v1::Partition& asked = plan.model().partition();
  const int64_t count = plan.stages_size();
  if (asked.stages_per_rank() != 0 && count != asked.stages_per_rank() * pp) {
    return "stages_per_rank";
  }
  if (!asked.layers_per_stage().empty() &&
      !std::ranges::equal(asked.layers_per_stage(), plan.stages(), {}, {},
                          &v1::Stage::layer_count)) {
    return "layers_per_stage";
  }
  for (int stage = 0; stage < count; ++stage) {
    const int64_t rank = plan.stages(stage).rank();
    if (asked.placement() == v1::Partition::LOOPED && rank != stage % pp) return "placement";
    if (asked.placement() == v1::Partition::V &&
        rank != std::min<int64_t>(stage, 2 * pp - 1 - stage)) {
      return "placement";
    }
  }
  return {};
}

}  // namespace

std::string PlanProgram::name() const {
  constexpr const char* kNames[] = {"train", "norm", "eval", "eval_end"};
  return kNames[static_cast<int>(role)];
}

const v1::Program& PlanProgram::program() const {
  if (phase() == Phase::kTrain) return is_step() ? plan.train() : plan.norm();
  return is_step() ? plan.eval() : plan.eval_end();
}

const LayerSpec& PlanProgram::FirstLayer(int stage) const {
  return job.LayerOf(static_cast<int>(plan.stages(stage).first_layer()));
}

const LayerSpec& PlanProgram::LastLayer(int stage) const {
  return job.LayerOf(
      static_cast<int>(plan.stages(stage).first_layer() + plan.stages(stage).layer_count()) - 1);
}

std::vector<int> PlanProgram::Holders(const TieSpec& tie) const {
  std::set<int> ranks;
  for (const v1::Stage& stage : plan.stages()) {
    if (job.Holds(tie, static_cast<int>(stage.first_layer()),
                  static_cast<int>(stage.layer_count()))) {
      ranks.insert(static_cast<int>(stage.rank()));
    }
  }
  return {ranks.begin(), ranks.end()};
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

bool CheckStages(const v1::Plan& plan, const Job& job, const SourceMap& source,
                 const SourceMap& model_source, Diagnostics& out) {
  const auto fail = [&](Code code, int stage, std::string message, std::string help) {
    out.Error(code, std::move(message))
        .At(stage < 0
                ? source.Find("stages", "stages")
                : source.Find(fmt::format("stages[{}]", stage), fmt::format("stage {}", stage)))
        .Help(std::move(help));
    return false;
  };
  if (plan.stages_size() > limits::kStages ||
      plan.stages_size() * job.sizes.accumulation > limits::kStageMicrobatches) {
    return fail(
        Code::kBadInput, -1,
        fmt::format("the plan is past the limit of {} stages, or of {} stages times microbatches",
                    Grouped(limits::kStages), Grouped(limits::kStageMicrobatches)),
        "use fewer stages or microbatches");
  }
  int64_t covered = 0;
  std::vector<bool> has_stage(job.sizes.pp);
  const std::string cover = "list the stages in order, so that they cover each layer once";
  for (int i = 0; i < plan.stages_size(); ++i) {
    const v1::Stage& stage = plan.stages(i);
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
    const v1::RankProgram& list = plan.rank(rank);
    for (int index = 0; index < list.ops_size(); ++index) {
      std::string fault = FaultOf(list.ops(index), list, plan);
      if (fault.empty() || out.Flooded(Code::kBadInput)) continue;
      out.Error(Code::kBadInput, std::move(fault))
          .At(plan.Locate(rank, index))
          .Help("correct the operation, or compile the model again");
    }
    if (!plan.is_step() && !list.slot_bytes().empty()) {
      out.Error(Code::kBadInput,
                fmt::format("the {} program has slots, but receives nothing", plan.name()))
          .At(plan.LocateRank(rank))
          .Help("remove them");
    }
  }
  return out.error_count() == errors;
}

}  // namespace ppc
