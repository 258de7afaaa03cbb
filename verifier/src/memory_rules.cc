#include <fmt/format.h>

#include <algorithm>

#include "plan_rules.h"
#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/plan_ops.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

using Op = v1::Op;

struct StageBytes {
  Work work;
  int64_t sent[2] = {};  // by direction: what leaves the rank for each microbatch
};

// The moment at which a rank holds most, by one measure.
struct Peak {
  WideInt activations = 0;
  WideInt unsent = 0;  // results that are held until their send has ended
  int op = 0;
  int64_t microbatches = 0;
};

std::vector<StageBytes> MeasureStages(const PlanProgram& plan) {
  const Job& job = plan.job;
  const auto& stages = plan.plan.stages();
  std::map<std::pair<const LayerSpec*, bool>, int64_t> known;
  const auto payload = [&](const LayerSpec& layer, bool gradient) {
    const auto [entry, is_new] = known.try_emplace({&layer, gradient});
    if (is_new) {
      entry->second =
          job.PayloadBytes(gradient ? GradientMembers(layer.inputs) : layer.outputs, plan.phase());
    }
    return entry->second;
  };
  std::vector<StageBytes> sizes(stages.size());
  for (int i = 0; i < stages.size(); ++i) {
    Work& work = sizes[i].work = job.WorkOf(static_cast<int>(stages[i].first_layer()),
                                            static_cast<int>(stages[i].layer_count()));
    if (i + 1 < stages.size() && stages[i + 1].rank() != stages[i].rank()) {
      sizes[i].sent[Op::ACTIVATION] = payload(plan.LastLayer(i), false);
    }
    if (i > 0 && stages[i - 1].rank() != stages[i].rank()) {
      sizes[i].sent[Op::GRADIENT] = payload(plan.FirstLayer(i), true);
    }
    if (plan.phase() == Phase::kTrain) continue;
    // Evaluation keeps nothing for a backward, so a stage's activations last only for its forward.
    const WideInt scaled =
        WideInt{work.activation_bytes + work.transient_bytes} * job.sizes.eval_micro;
    work.transient_bytes = Saturate(-FloorDivide(-scaled, job.sizes.micro));
    work.activation_bytes = 0;
  }
  return sizes;
}

struct RankPeaks {
  Peak of_activations;
  Peak of_total;
};

RankPeaks Walk(const v1::RankProgram& list, const std::vector<StageBytes>& stages) {
  RankPeaks peaks;
  Peak now;
  for (; now.op < list.ops_size(); ++now.op) {
    const Op& op = list.ops(now.op);
    const StageBytes& stage = stages[op.stage()];
    if (op.kind() == Op::WAIT) now.unsent -= stage.sent[op.direction()];
    if (op.kind() > Op::BACKWARD_WEIGHT) continue;
    const Work& work = stage.work;
    const bool is_forward = op.kind() == Op::FORWARD;
    const bool is_weight = op.kind() == Op::BACKWARD_WEIGHT;
    const int64_t before = is_forward  ? 0
                           : is_weight ? work.weight_grad_bytes
                                       : work.activation_bytes;
    const int64_t after = is_forward                        ? work.activation_bytes
                          : op.kind() == Op::BACKWARD_INPUT ? work.weight_grad_bytes
                                                            : 0;
    if (!is_weight) now.unsent += stage.sent[is_forward ? Op::ACTIVATION : Op::GRADIENT];
    now.microbatches += is_forward ? 1 : 0;
    Peak during = now;
    during.activations +=
        std::max<int64_t>(0, after - before) + (is_weight ? 0 : work.transient_bytes);
    if (during.activations > peaks.of_activations.activations) peaks.of_activations = during;
    if (during.activations + during.unsent > peaks.of_total.activations + peaks.of_total.unsent) {
      peaks.of_total = during;
    }
    now.activations += after - before;
    now.microbatches -= op.kind() == Op::BACKWARD || is_weight ? 1 : 0;
  }
  return peaks;
}

// The rank that is furthest over one limit. The others have the same cause, and are only counted.
struct Excess {
  int64_t limit = 0;
  int64_t needed = 0;
  int ranks_over = 0;
  int rank = 0;
  Peak peak;
  std::string parts;
  bool parameters_alone = false;

  bool Note(int64_t bytes, int at_rank, const Peak& at_peak) {
    ranks_over += limit > 0 && bytes > limit ? 1 : 0;
    if (bytes <= needed) return false;
    std::tie(needed, rank, peak) = std::tuple(bytes, at_rank, at_peak);
    return true;
  }
};

void Report(const Excess& excess, std::string_view purpose, const std::string& field,
            const PlanProgram& plan, const SourceMap& model_source, Diagnostics& out) {
  if (excess.ranks_over == 0) return;
  const bool in_eval = plan.phase() == Phase::kEval;
  const std::string remedy =
      excess.parameters_alone ? "spread the layers over more ranks"
      : in_eval               ? "lower batch.eval_micro"
                : "use smaller microbatches, recomputation or a schedule that holds fewer";
  const std::string holding =
      in_eval ? ""
              : fmt::format(", with {} in flight",
                            Count(excess.peak.microbatches, "microbatch", "microbatches"));
  out.Error(Code::kOutOfMemory,
            fmt::format("{}rank {} needs {}{}, which is {} over the limit of {}",
                        in_eval ? "in evaluation, " : "", excess.rank, ByteSize(excess.needed),
                        purpose, ByteSize(excess.needed - excess.limit), ByteSize(excess.limit)))
      .At(model_source.Find(field, field))
      .Note(fmt::format("the peak is at {}{}",
                        Describe(plan.rank(excess.rank).ops(excess.peak.op), plan.plan.model()),
                        holding))
      .Note(excess.parts)
      .Note(excess.ranks_over > 1 ? fmt::format("{} of {} ranks are over the limit",
                                                excess.ranks_over, plan.rank_count())
                                  : "")
      .With({{"rank", excess.rank}, {"needed_bytes", excess.needed}, {"limit_bytes", excess.limit}})
      .Help(fmt::format("{}, or raise {} to {}", remedy, field, excess.needed));
}

}  // namespace

MemoryPeak CheckMemory(const PlanProgram& plan, const SourceMap& model_source, Diagnostics& out) {
  const std::vector<StageBytes> stages = MeasureStages(plan);
  std::vector<int64_t> parameters(plan.rank_count());
  for (int i = 0; i < std::ssize(stages); ++i) {
    parameters[plan.plan.stages(i).rank()] += stages[i].work.parameter_bytes;
  }
  Excess activations{plan.job.activation_limit_bytes};
  Excess total{plan.job.memory_bytes};
  for (int rank = 0; rank < plan.rank_count(); ++rank) {
    const RankPeaks peaks = Walk(plan.rank(rank), stages);
    activations.Note(Saturate(peaks.of_activations.activations), rank, peaks.of_activations);
    WideInt buffers = peaks.of_total.unsent;
    for (const uint64_t bytes : plan.rank(rank).slot_bytes()) buffers += bytes;
    if (!total.Note(Saturate(parameters[rank] + peaks.of_total.activations + buffers), rank,
                    peaks.of_total)) {
      continue;
    }
    total.parameters_alone = parameters[rank] >= total.limit;
    total.parts = fmt::format(
        "parameters take {}, activations {} and message buffers {}", ByteSize(parameters[rank]),
        ByteSize(Saturate(peaks.of_total.activations)), ByteSize(Saturate(buffers)));
  }
  Report(activations, " for activations", "schedule.activation_limit_bytes", plan, model_source,
         out);
  Report(total, "", "cluster.memory_bytes", plan, model_source, out);
  return {activations.needed, total.needed};
}

}  // namespace ppc
