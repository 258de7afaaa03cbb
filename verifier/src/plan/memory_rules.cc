#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "plan/plan_rules.h"
#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/model_locations.h"
#include "ppc/schemas/plan.h"
#include "ppc/schemas/stage_memory.h"
#include "ppc/schemas/text.h"
#include "ppc/verifier/explanations.h"

namespace ppc {
namespace {

struct StageBytes {
  StageSpan place;
  StageMemory memory;
  ShardMemory shards;
  bool sends[2] = {};      // by direction: whether a result leaves the rank
  int64_t result[2] = {};  // and what it then holds, or holds for a neighbour on the same rank
};

// The moment at which a rank holds most, by one measure.
struct Peak {
  WideInt activations = 0;
  WideInt unsent = 0;  // results that are held until their send has ended, or they have been used
  int op = 0;
  int64_t microbatches = 0;
  WideInt unsharded = 0;  // weights and gradients that are whole for now

  WideInt total() const { return activations + unsent + unsharded; }
};

std::vector<StageBytes> MeasureStages(const PlanProgram& plan) {
  const Job& job = plan.job;
  const auto& stages = plan.plan.stages;
  std::map<std::pair<const LayerSpec*, bool>, int64_t> known;
  const auto payload = [&](const LayerSpec& layer, bool gradient) {
    const auto [entry, is_new] = known.try_emplace({&layer, gradient});
    if (is_new) {
      entry->second =
          job.PayloadBytes(gradient ? GradientMembers(layer.inputs) : layer.outputs, plan.phase());
    }
    return entry->second;
  };
  std::vector<StageBytes> sizes(std::ssize(stages));
  for (int i = 0; i < std::ssize(stages); ++i) {
    StageBytes& stage = sizes[i];
    const bool has_next = i + 1 < std::ssize(stages);
    stage.sends[Op::kActivation] = has_next && stages[i + 1].rank() != stages[i].rank();
    stage.sends[Op::kGradient] = i > 0 && stages[i - 1].rank() != stages[i].rank();
    stage.place = {static_cast<int>(stages[i].first_layer()),
                   static_cast<int>(stages[i].layer_count()), i > 0 && !stage.sends[Op::kGradient],
                   has_next && !stage.sends[Op::kActivation]};
    stage.memory = MemoryOfStage(job, stage.place, plan.phase());
    stage.shards = ShardMemoryOfStage(job, stage.place);
    stage.result[Op::kActivation] = has_next ? stage.memory.result[Op::kActivation] : 0;
    stage.result[Op::kGradient] = stage.memory.result[Op::kGradient];
    if (stage.memory.itemized) continue;
    if (stage.sends[Op::kActivation])
      stage.result[Op::kActivation] = payload(plan.LastLayer(i), false);
    if (stage.sends[Op::kGradient]) stage.result[Op::kGradient] = payload(plan.FirstLayer(i), true);
  }
  return sizes;
}

// What a rank holds throughout a step.
struct Standing {
  WideInt parameters = 0;
  WideInt data = 0;
  WideInt slots = 0;
  WideInt tied = 0;  // the tied weights and their gradients alone, by their types
};

std::vector<Standing> MeasureStanding(const PlanProgram& plan,
                                      const std::vector<StageBytes>& stages) {
  const Job& job = plan.job;
  std::vector<Standing> ranks(plan.rank_count());
  std::vector<std::set<int>> fields(ranks.size());
  std::vector<std::map<const TieSpec*, int64_t>> holders(ranks.size());
  for (int i = 0; i < std::ssize(stages); ++i) {
    const size_t rank = plan.plan.stages[i].rank();
    const StageSpan& place = stages[i].place;
    ranks[rank].parameters += job.WorkOf(place.first_copy, place.count).parameter_bytes;
    for (int copy = place.first_copy; copy < place.first_copy + place.count; ++copy) {
      const std::vector<int>& reads = job.LayerOf(copy).reads;
      if (stages[i].memory.itemized) fields[rank].insert(reads.begin(), reads.end());
      for (const TieSpec& tie : job.ties) {
        if (job.Holds(tie, copy, 1)) ++holders[rank][&tie];
      }
    }
  }
  // A padded microbatch is a copy, beside the rows that it was made of.
  const int64_t microbatches =
      job.sizes.accumulation + (job.feed(plan.phase()).last_batch == Feed::LastBatch::kPad ? 1 : 0);
  for (int rank = 0; rank < plan.rank_count(); ++rank) {
    Standing& standing = ranks[rank];
    for (const auto& [tie, count] : holders[rank]) {
      standing.parameters -= WideInt{tie->parameter_bytes} * (count - 1);
      standing.tied += WideInt{job.Largest(tie->parameter.Bytes(), Phase::kTrain)} *
                       (tie->parameter.requires_grad ? 2 : 1) / job.sizes.shard;
    }
    for (const int field : fields[rank]) {
      standing.data += WideInt{job.Largest(job.data[field].Bytes(), plan.phase())} * microbatches;
    }
    for (const uint64_t bytes : plan.rank(rank).slot_bytes) standing.slots += bytes;
  }
  return ranks;
}

struct RankPeaks {
  Peak of_activations;
  Peak of_total;
};

// The bytes of the results that are held, by stage, microbatch and direction.
class HeldResults {
 public:
  static constexpr int64_t kNone = -1;

  explicit HeldResults(const PlanProgram& plan)
      : microbatches_(plan.job.sizes.accumulation),
        bytes_(2 * plan.plan.stages.size() * microbatches_, kNone) {}

  int64_t& At(size_t stage, size_t microbatch, Op::Direction direction) {
    return bytes_[2 * (stage * microbatches_ + microbatch) + direction];
  }

 private:
  size_t microbatches_;
  std::vector<int64_t> bytes_;
};

// The weights and gradients that are whole on one rank, under Cluster.zero.
class Unsharded {
 public:
  Unsharded(const PlanProgram& program, const RankProgram& list,
            const std::vector<StageBytes>& stages)
      : plan_(program.plan), microbatches_(program.job.sizes.accumulation), stages_(stages) {
    for (const Op& op : list.ops) {
      const Planned* call = op.kind == Op::kCollective ? plan_.CollectiveOf(op) : nullptr;
      if (call != nullptr && call->purpose() == Planned::SCATTER) ++held_[call->index()].scatters;
    }
  }

  // Returns the bytes during the operation.
  WideInt Follow(const Op& op) {
    const Planned* call = plan_.CollectiveOf(op);
    if (call != nullptr && MovesShards(call->purpose())) Move(*call, op.kind == Op::kCollective);
    if (op.kind == Op::kRelease) bytes_ -= stages_[op.stage].shards.kept_weights;
    if (!op.is_compute() || op.kind == Op::kForward || held_.empty()) return bytes_;
    const ShardMemory& shards = stages_[op.stage].shards;
    Held& held = held_[op.stage];
    // A step of one microbatch scatters in its only backward pass, and so keeps nothing.
    const bool keeps = held.scatters == 1 && microbatches_ > 1;
    const int64_t early = op.kind == Op::kBackwardInput ? shards.early_gradients : held.lasting;
    Set(held.lasting, keeps ? shards.kept_gradients : early);
    if (keeps || !op.ends_backward()) return bytes_;
    const WideInt during = bytes_ + shards.scatter;
    Set(held.leaving, shards.scatter_tail);
    return during;
  }

 private:
  struct Held {
    int scatters = 0;
    int ended = 0;
    int64_t lasting = 0;  // gradients, until the last scatter has ended
    int64_t leaving = 0;  // and until the present one has
  };

  void Set(int64_t& part, int64_t bytes) { bytes_ += bytes - std::exchange(part, bytes); }

  void Move(const Planned& call, bool starts) {
    const ShardMemory& shards = stages_[call.index()].shards;
    if (call.purpose() == Planned::GATHER) {
      bytes_ += starts ? shards.kept_weights + shards.gather : -shards.gather;
    } else if (call.purpose() == Planned::BRIEF_GATHER) {
      bytes_ += starts ? shards.brief_gather : -shards.brief_gather;
    } else if (!starts) {
      Held& held = held_[call.index()];
      Set(held.leaving, 0);
      if (++held.ended == held.scatters) Set(held.lasting, 0);
    }
  }

  const Plan& plan_;
  int64_t microbatches_;
  const std::vector<StageBytes>& stages_;
  std::map<size_t, Held> held_;  // by stage
  WideInt bytes_ = 0;
};

class Walk {
 public:
  Walk(const PlanProgram& plan, const RankProgram& list, const std::vector<StageBytes>& stages,
       HeldResults& results)
      : stages_(stages), results_(results) {
    Unsharded unsharded(plan, list, stages);
    int64_t closing = 0;
    for (; now_.op < std::ssize(list.ops); ++now_.op) {
      const Op& op = list.ops[now_.op];
      now_.unsharded = unsharded.Follow(op);
      if (op.kind == Op::kWait) Release(op.stage, op.microbatch, op.direction);
      if (op.kind <= Op::kBackwardWeight) Compute(op);
      if (op.kind == Op::kForward) closing = std::max(closing, stages[op.stage].memory.closing);
    }
    if (closing > peaks_.of_total.total()) {
      peaks_.of_total = {.unsent = closing, .op = static_cast<int>(list.ops.size()) - 1};
    }
  }

  const RankPeaks& peaks() const { return peaks_; }

 private:
  struct Levels {
    int64_t before;
    int64_t most;
    int64_t after;
  };

  static Levels LevelsOf(Op::Kind kind, const StageMemory& memory) {
    if (kind == Op::kForward) return {0, memory.forward_peak, memory.held};
    if (kind == Op::kBackward) return {memory.held, memory.backward_peak, 0};
    if (kind == Op::kBackwardInput) return {memory.held, memory.input_peak, memory.deferred};
    return {memory.deferred, memory.weight_peak, 0};
  }

  void Compute(const Op& op) {
    const StageBytes& stage = stages_[op.stage];
    const bool is_forward = op.kind == Op::kForward;
    const bool is_weight = op.kind == Op::kBackwardWeight;
    const Op::Direction direction = is_forward ? Op::kActivation : Op::kGradient;
    const Levels levels = LevelsOf(op.kind, stage.memory);
    now_.microbatches += is_forward ? 1 : 0;
    Peak during = now_;
    during.activations += levels.most - levels.before;
    during.unsent += is_weight || stage.memory.itemized ? 0 : stage.result[direction];
    if (during.activations > peaks_.of_activations.activations) peaks_.of_activations = during;
    if (during.total() > peaks_.of_total.total()) peaks_.of_total = during;
    now_.activations += levels.after - levels.before;
    now_.microbatches -= op.kind == Op::kBackward || is_weight ? 1 : 0;
    if (is_weight) return;

    if (is_forward ? stage.place.after_local : stage.place.before_local) {
      Release(is_forward ? op.stage - 1 : op.stage + 1, op.microbatch, direction);
    }
    if (stage.sends[direction] || stage.result[direction] > 0) {
      now_.unsent += results_.At(op.stage, op.microbatch, direction) = stage.result[direction];
    }
    int64_t& output = results_.At(op.stage, op.microbatch, Op::kActivation);
    if (!is_forward && output != HeldResults::kNone) {
      output += stage.memory.held_result;
      now_.unsent += stage.memory.held_result;
    }
  }

  void Release(uint32_t stage, uint32_t microbatch, Op::Direction direction) {
    int64_t& result = results_.At(stage, microbatch, direction);
    if (result != HeldResults::kNone) now_.unsent -= std::exchange(result, HeldResults::kNone);
  }

  const std::vector<StageBytes>& stages_;
  HeldResults& results_;
  Peak now_;
  RankPeaks peaks_;
};

std::string PartsText(const Standing& standing, const Peak& peak) {
  std::vector<std::string> parts = {"parameters take " + ByteSize(Saturate(standing.parameters)),
                                    "activations " + ByteSize(Saturate(peak.activations))};
  if (peak.unsharded > 0) {
    parts.push_back("whole weights and gradients " + ByteSize(Saturate(peak.unsharded)));
  }
  if (standing.data > 0) parts.push_back("data " + ByteSize(Saturate(standing.data)));
  parts.push_back("message buffers " + ByteSize(Saturate(standing.slots + peak.unsent)));
  return JoinWords(parts, "and");
}

// A peak that is only assumed to fit may still be known not to.
void WarnOfTies(const PlanProgram& plan, const std::vector<Standing>& ranks,
                const SourceMap& model_source, Diagnostics& out) {
  const auto worst = std::ranges::max_element(ranks, {}, &Standing::tied);
  const int64_t limit = plan.job.memory_bytes;
  if (limit == 0 || worst->tied <= limit || plan.phase() != Phase::kTrain) return;
  out.Warning(Code::kOutOfMemory,
              fmt::format("the tied parameters of rank {} alone take {} with their gradients, and "
                          "the limit is {}",
                          worst - ranks.begin(), ByteSize(Saturate(worst->tied)), ByteSize(limit)))
      .At(LocateTie(model_source, 0))
      .Help("count them in the parameter_bytes of their layers");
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
  const bool is_imported = plan.plan.model.has_estimate() && !plan.plan.model.has_capture();
  const int64_t device_bytes = Saturate(plan.plan.model.estimate().device_bytes());
  const std::string remedy =
      excess.parameters_alone
          ? (plan.job.sizes.dp > 1 && plan.job.sizes.zero < 3
                 ? "shard the parameters with cluster.zero, spread the layers over more ranks"
                 : "spread the layers over more ranks")
      : in_eval ? "lower batch.eval_micro"
                : "use smaller microbatches, recomputation or a schedule that holds fewer";
  const std::string holding =
      in_eval ? ""
              : fmt::format(", with {} in flight",
                            Count(excess.peak.microbatches, "microbatch", "microbatches"));
  out.Error(
         Code::kOutOfMemory,
         fmt::format("{}rank {} needs {}{}{}, which is {} over the limit of {}",
                     in_eval ? "in evaluation, " : "", excess.rank,
                     plan.plan.model.has_estimate() ? "an estimated " : "", ByteSize(excess.needed),
                     purpose, ByteSize(excess.needed - excess.limit), ByteSize(excess.limit)))
      .At(model_source.Find(field, field))
      .Note(fmt::format("the peak is at {}{}",
                        Describe(plan.rank(excess.rank).ops[excess.peak.op], plan.plan), holding))
      .Note(excess.parts)
      .Note(field == "cluster.memory_bytes" && device_bytes > excess.limit
                ? fmt::format("the limit leaves {} of the device for CUDA, NCCL and fragmentation",
                              ByteSize(device_bytes - excess.limit))
                : "")
      .Note(excess.ranks_over > 1 ? fmt::format("{} of {} ranks are over the limit",
                                                excess.ranks_over, plan.rank_count())
                                  : "")
      .With({{"rank", excess.rank}, {"needed_bytes", excess.needed}, {"limit_bytes", excess.limit}})
      .Help(is_imported ? "shard, split or recompute more in the job's own files; `ppc tune` finds "
                          "the layouts that fit"
                        : fmt::format("{}, or raise {} to {}", remedy, field, excess.needed));
}

}  // namespace

MemoryPeak CheckMemory(const PlanProgram& plan, const SourceMap& model_source, Diagnostics& out) {
  const std::vector<StageBytes> stages = MeasureStages(plan);
  const std::vector<Standing> ranks = MeasureStanding(plan, stages);
  HeldResults results(plan);
  Excess activations{plan.job.activation_limit_bytes};
  Excess total{plan.job.memory_bytes};
  for (int rank = 0; rank < plan.rank_count(); ++rank) {
    const RankPeaks peaks = Walk(plan, plan.rank(rank), stages, results).peaks();
    activations.Note(Saturate(peaks.of_activations.activations), rank, peaks.of_activations);
    const Standing& standing = ranks[rank];
    const WideInt bytes =
        standing.parameters + standing.data + standing.slots + peaks.of_total.total();
    if (!total.Note(Saturate(bytes), rank, peaks.of_total)) continue;
    total.parameters_alone = standing.parameters >= total.limit;
    total.parts = PartsText(standing, peaks.of_total);
  }
  if (total.ranks_over == 0) WarnOfTies(plan, ranks, model_source, out);
  Report(activations, " for activations", "schedule.activation_limit_bytes", plan, model_source,
         out);
  Report(total, "", "cluster.memory_bytes", plan, model_source, out);
  return {activations.needed, total.needed};
}

constexpr Explanation about::kOutOfMemory = {
    "A rank's peak is over a memory limit",
    "Parameters, data, activations in flight, transient tensors and message buffers must fit in "
    "cluster.memory_bytes, and activations alone in schedule.activation_limit_bytes. "
    "GPipe holds every microbatch at once; "
    "1F1B at most one for each rank. `ppc simulate --compare` lists the peak of every schedule. "
    "In `ppc dry-run`, a rank's live tensors must fit in the memory of --device or --memory-gib.",
    R"(# Each stage holds 1 GB for a microbatch.
batch { micro: 1 accumulation: 8 }
schedule { kind: GPIPE activation_limit_bytes: 4000000000 })",
    R"(batch { micro: 1 accumulation: 8 }
schedule { kind: ONE_F_ONE_B activation_limit_bytes: 4000000000 })"};

}  // namespace ppc
