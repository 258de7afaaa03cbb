// What Megatron refuses once it knows the data axis, and so the number of microbatches.
#include <fmt/format.h>

#include "frontends/assembly.h"
#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

[[noreturn]] void Reject(const Location& where, const std::string& why, std::string help,
                         Code code) {
  Refuse(where, "Megatron would refuse this job: " + why, std::move(help), code);
}

// Those of a ramp or a schedule.
std::vector<Fact> EarlierBatches(const Sizes& sizes, const Facts& facts) {
  if (!facts.ramp_start) return facts.scheduled_batches;
  const int64_t start = facts.ramp_start.value;
  const int64_t end = facts.global_batch.Or(sizes.global_batch());
  if (start > end || (end - start) % facts.ramp_increment != 0) {
    Reject(facts.ramp_start.where,
           fmt::format("a ramp from {} in steps of {} never has the global batch of {}", start,
                       facts.ramp_increment, end),
           "change the ramp's first two numbers", Code::kBatchMismatch);
  }
  // With more batches than a step may have microbatches, the second already fails to divide.
  std::vector<Fact> batches;
  for (int64_t batch = start; batch < end && std::ssize(batches) < limits::kMicrobatches;
       batch += facts.ramp_increment)
    batches.push_back({batch, facts.ramp_start.where});
  return batches;
}

void CheckGroups(const Sizes& sizes, const Facts& facts, const Fact& batch) {
  const Fact& given = facts.microbatch_group;
  const int64_t group = given.Or(sizes.pp);
  const int64_t microbatches = batch.value / (sizes.micro * sizes.dp);
  const int64_t rest = microbatches % group;
  if (group >= sizes.pp && group <= microbatches && (rest == 0 || rest >= sizes.pp)) return;
  Reject(given ? given.where : batch.where,
         fmt::format("it interleaves {} in groups of {}, and each group needs at least {}, one for "
                     "each pipeline rank",
                     Count(microbatches, "microbatch", "microbatches"), group, sizes.pp),
         fmt::format("make the batch of {} a multiple of {}, with groups of {} or more",
                     batch.value, std::max(group, sizes.pp) * sizes.micro * sizes.dp, sizes.pp),
         Code::kBatchMismatch);
}

void CheckBatches(const Sizes& sizes, Importer& importer) {
  const Facts& facts = importer.facts;
  const int64_t unit = sizes.micro * sizes.dp;
  const bool interleaves =
      std::ssize(facts.stages) > sizes.pp && importer.request.layers_per_stage.empty();
  const std::vector<Fact> earlier = EarlierBatches(sizes, facts);
  for (const Fact& batch : earlier) {
    if (batch.value < unit || (batch.value % unit != 0 && !facts.rounds_batch_down)) {
      Reject(batch.where,
             fmt::format("on its way to a batch of {} it has one of {}, which is no multiple of "
                         "micro {} x data {}",
                         sizes.global_batch(), batch.value, sizes.micro, sizes.dp),
             fmt::format("make every batch a multiple of {}", unit), Code::kBatchMismatch);
    }
    if (interleaves) CheckGroups(sizes, facts, batch);
  }
  if (!earlier.empty()) {
    importer.Assume(
        fmt::format("the model has the last batch of {}; the earlier ones divide too, but only "
                    "this one is proved",
                    earlier[0].where.label));
  }
  if (!interleaves) return;
  CheckGroups(sizes, facts, {sizes.global_batch(), facts.global_batch.where});
  // ppc's interleaved order has as many groups as it can fill.
  const int64_t ours = CeilDivide(sizes.accumulation, sizes.accumulation / sizes.pp);
  if (facts.microbatch_group.Or(ours) != ours) {
    Refuse(facts.microbatch_group.where,
           fmt::format("ppc interleaves groups of {}, and those of {} hold other activations",
                       Count(ours, "microbatch", "microbatches"), facts.microbatch_group.value),
           "leave the flag out, as `--ignore-flag "
           "microbatch-group-size-per-virtual-pipeline-stage` does");
  }
}

void CheckLayers(const Sizes& sizes, const Facts& facts) {
  const Architecture& model = *facts.architecture;
  const auto require_split = [&](int64_t width, int64_t ranks) {
    if (width % ranks != 0)
      Reject(model.where,
             fmt::format("a feed-forward width of {} cannot be split over a tensor axis of {}",
                         width, ranks),
             "change one of the two", Code::kShapeMismatch);
  };
  for (const Block& block : model.blocks) require_split(block.feed_forward, sizes.tp);
  if (model.experts == 0) return;
  const estimate::Method& method = facts.method;
  const int64_t tensor = method.expert_tensor != 0 ? method.expert_tensor : sizes.tp;
  require_split(model.expert_feed_forward, tensor);
  if (sizes.tp > 1 && !method.sequence_parallel)
    Reject(facts.tensor.where, "experts under a tensor axis need sequence parallelism",
           "add --sequence-parallel", Code::kBadInput);
  if (tensor > 1 && model.feed_forward_bias)
    Reject(facts.tensor.where, "experts with biases cannot be split over a tensor axis",
           "add --disable-bias-linear, or --expert-tensor-parallel-size 1", Code::kBadInput);
  const int64_t replicas = sizes.world() / sizes.pp / (tensor * method.expert_parallel);
  if (replicas % facts.optimizer_copies.Or(1) != 0) {
    Reject(facts.optimizer_copies.where,
           fmt::format("an expert's {} cannot be divided among {} copies of the optimizer",
                       Count(replicas, "replica"), facts.optimizer_copies.value),
           "give a divisor of that number", Code::kWorldSizeMismatch);
  }
}

}  // namespace

void CheckMegatronLimits(const Sizes& sizes, Importer& importer) {
  const Facts& facts = importer.facts;
  CheckBatches(sizes, importer);
  if (sizes.dp * sizes.cp % facts.optimizer_copies.Or(1) != 0) {
    Reject(facts.optimizer_copies.where,
           fmt::format("{} cannot be divided among {} copies of the optimizer",
                       Count(sizes.dp * sizes.cp, "replica"), facts.optimizer_copies.value),
           "give a divisor of the data axis times the context axis", Code::kWorldSizeMismatch);
  }
  if (!facts.architecture) return;
  CheckLayers(sizes, facts);
  if (sizes.cp > 1 && facts.method.score_matrix) {
    importer.result.diagnostics
        .Warning(Code::kBadInput, "Megatron runs a context axis only with fused attention")
        .At(facts.architecture->where)
        .Help("train in 16 bits, with Transformer Engine and its default --attention-backend");
  }
}

}  // namespace ppc::importer
