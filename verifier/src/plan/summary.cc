#include "plan/summary.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

std::string RangeText(Interval range) {
  return range.min == range.max ? std::to_string(range.min)
                                : fmt::format("{}..{}", range.min, range.max);
}

// "b = 4 or 8, s = 1..1024".
std::string CoveredValues(const Job& job) {
  std::vector<Interval> rows;
  for (const Phase phase : job.phases()) {
    std::ranges::copy(job.feed(phase).Rows(), std::back_inserter(rows));
  }
  std::ranges::sort(rows, {}, &Interval::min);
  std::vector<Interval> merged;
  for (const Interval range : rows) {
    if (merged.empty() || range.min > merged.back().max + 1) merged.push_back(range);
    merged.back().max = std::max(merged.back().max, range.max);
  }
  std::vector<std::string> words(merged.size());
  std::ranges::transform(merged, words.begin(), RangeText);
  std::string text = "b = " + JoinWords(words, "or");
  for (const SymbolSpec& symbol : job.symbols) {
    if (symbol.varies != Varies::kByRank) {
      text += fmt::format(", {} = {}", symbol.name, RangeText(symbol.range));
    }
  }
  return text;
}

int64_t CountSends(const Plan& plan) {
  int64_t sends = 0;
  for (const RankProgram& list : plan.program(Role::kTrain))
    sends += std::ranges::count(list.ops, Op::kSend, &Op::kind);
  return sends;
}

// What no layer lists can only be assumed.
void SummarizeLayerCollectives(const Job& job, std::vector<std::string>& proved,
                               std::vector<std::string>& assumed) {
  int64_t calls = 0;
  std::set<Group> listed;
  for (const LayerSpec& layer : job.layers) {
    for (const CollectiveSpec& each : layer.collectives) {
      if (!job.MayRunInLayer(each)) continue;
      calls += layer.repeat;
      listed.insert(each.group);
    }
  }
  if (calls > 0) {
    proved.push_back(
        fmt::format("all peers agree on the kind, order, type and number of the {} inside layers",
                    Count(calls, "collective")));
    assumed.emplace_back(
        "each layer makes just the calls that it lists, which the executor checks");
  }
  if (!job.AllowsFillers(Phase::kTrain)) {
    assumed.emplace_back(
        "no replica has an empty or weightless microbatch where another has work, which the "
        "executor checks");
  }
  std::vector<std::string> unlisted;
  for (const auto& [name, size, group] : {std::tuple{"tensor", job.sizes.tp, Group::kTensor},
                                          {"context", job.sizes.cp, Group::kContext},
                                          {"expert", job.sizes.ep, Group::kExpert}}) {
    if (size > 1 && !listed.contains(group) && !job.is_captured) unlisted.emplace_back(name);
  }
  if (unlisted.empty()) return;
  assumed.push_back(
      fmt::format("communication inside a layer ({} parallelism) is the same on all its peers: no "
                  "layer lists those collectives",
                  JoinWords(unlisted, "and")));
}

// Says how many layers lack something, or nothing if none does.
template <typename Test>
std::string Lacking(const v1::Model& model, std::string_view what, Test lacks) {
  int64_t count = 0;
  for (const v1::Layer& layer : model.layers()) {
    if (!layer.cost().has_memory() && lacks(layer.cost())) count += std::max(1U, layer.repeat());
  }
  if (count == 0) return "";
  return fmt::format("{} declare{} no {}", Count(count, "layer"), count == 1 ? "s" : "", what);
}

// "s = 128 and n = 4", or nothing if no symbol is open.
std::string TypicalValues(const Job& job) {
  std::vector<std::string> values;
  for (const SymbolSpec& symbol : job.symbols) {
    if (symbol.typical) values.push_back(fmt::format("{} = {}", symbol.name, *symbol.typical));
  }
  return JoinWords(values, "and");
}

void SummarizeSampling(const v1::Model& model, std::vector<std::string>& assumed) {
  int64_t count = 0;
  for (const v1::Layer& layer : model.layers()) {
    if (layer.module().sampled()) count += std::max(1U, layer.repeat());
  }
  if (count == 0) return;
  assumed.push_back(
      fmt::format("the types of {}, which were traced at a few sizes, hold at all others; the "
                  "executor checks every output before it is sent",
                  Count(count, "layer")));
}

// Bytes that no one has declared prove nothing.
void SummarizeMemory(const v1::Model& model, const Job& job, const MemoryPeak& peak,
                     std::vector<std::string>& proved, std::vector<std::string>& assumed) {
  std::string gap = Lacking(model, "bytes", [](const v1::Cost& cost) {
    return cost.activation_bytes() == 0 && cost.parameter_bytes() == 0;
  });
  if (gap.empty()) gap = Lacking(model, "transient bytes", [](const v1::Cost&) { return true; });
  if (job.HasOpenSymbols()) {
    assumed.push_back(
        fmt::format("the peak fits the device: costs are for the typical {}, and a larger "
                    "microbatch takes more",
                    TypicalValues(job)));
  } else if (job.memory_bytes == 0) {
    assumed.emplace_back("the peak fits the device: cluster.memory_bytes is not set");
  } else if (!gap.empty()) {
    assumed.push_back(fmt::format("{}, so the peak of at least {} may exceed {}", gap,
                                  ByteSize(peak.total), ByteSize(job.memory_bytes)));
  } else {
    proved.push_back(
        fmt::format("the peak of {} fits in {}", ByteSize(peak.total), ByteSize(job.memory_bytes)));
    assumed.emplace_back(
        "a step starts without gradients, and the limit leaves room for the optimizer's "
        "temporaries, the trainer's own tensors, the allocator and GPU libraries");
  }
  if (job.activation_limit_bytes == 0) return;
  gap = Lacking(model, "activation bytes",
                [](const v1::Cost& cost) { return cost.activation_bytes() == 0; });
  if (gap.empty()) {
    proved.push_back(fmt::format("activations peak at {}, within {}", ByteSize(peak.activations),
                                 ByteSize(job.activation_limit_bytes)));
  } else {
    assumed.push_back(fmt::format("{}, so activations of at least {} may exceed {}", gap,
                                  ByteSize(peak.activations),
                                  ByteSize(job.activation_limit_bytes)));
  }
}

std::vector<std::string> SummarizeEstimate(const v1::Estimate& estimate, const Job& job,
                                           const MemoryPeak& peak) {
  std::string line = "the peak is " + ByteSize(peak.total);
  const int64_t room = Saturate(estimate.device_bytes()) - job.memory_bytes;
  if (job.memory_bytes == 0) {
    line += ", and cluster.memory_bytes is not set";
  } else {
    line =
        fmt::format("the peak of {} fits in {}", ByteSize(peak.total), ByteSize(job.memory_bytes));
    if (room > 0)
      line += fmt::format(", which leaves {} for CUDA, NCCL and fragmentation", ByteSize(room));
  }
  if (job.HasOpenSymbols())
    line += fmt::format("; that is for {}, and a larger microbatch takes more", TypicalValues(job));
  if (job.activation_limit_bytes == 0) return {line};
  return {line, fmt::format("activations peak at {}, within {}", ByteSize(peak.activations),
                            ByteSize(job.activation_limit_bytes))};
}

}  // namespace

void Summarize(const Plan& plan, const Job& job, Semantics semantics, const MemoryPeak& peak,
               Findings& findings) {
  const Sizes& sizes = job.sizes;
  std::vector<std::string> proved = {
      fmt::format(
          "{} = pipeline {} x data {}{}{}{}; batch {} = micro {} x accumulation {} x data {}",
          Count(sizes.world(), "rank"), sizes.pp, sizes.dp,
          sizes.ep > 1 ? fmt::format(" (expert {})", sizes.ep) : "",
          sizes.tp > 1 ? fmt::format(" x tensor {}", sizes.tp) : "",
          sizes.cp > 1 ? fmt::format(" x context {}", sizes.cp) : "", sizes.global_batch(),
          sizes.micro, sizes.accumulation, sizes.dp),
      fmt::format("{} in {} agree on arity, dtype, shape and gradients, for {}",
                  Count(job.copy_count(), "layer"),
                  Count(static_cast<int>(plan.stages.size()), "stage"), CoveredValues(job)),
      fmt::format("every send meets its own receive ({} a training step), and every group enters "
                  "its collectives alike",
                  Grouped(CountSends(plan))),
      fmt::format("no timing can deadlock in training{}, under the {} semantics",
                  job.eval ? " or evaluation" : "", SemanticsName(semantics)),
      std::string("each microbatch is computed once, reductions follow the last gradient, and no "
                  "buffer is overwritten in use")};
  if (sizes.zero > 0) {
    proved.push_back(fmt::format(
        "with ZeRO stage {} over {}, each stage computes on whole weights, and each gradient "
        "reaches its shard",
        sizes.zero, Count(sizes.shard, "replica")));
  }
  std::vector<std::string> gaps;
  SummarizeLayerCollectives(job, proved, gaps);
  if (plan.model.has_estimate()) {
    findings.estimated = SummarizeEstimate(plan.model.estimate(), job, peak);
  } else {
    SummarizeMemory(plan.model, job, peak, proved, gaps);
  }
  findings.proved.insert(findings.proved.begin(), proved.begin(), proved.end());

  findings.assumed.emplace_back(
      "each layer does what it declares, which the executor checks between stages");
  SummarizeSampling(plan.model, findings.assumed);
  for (const Assumption& assumption : job.assumptions) {
    findings.assumed.push_back(Quoted(assumption.text) + ", which the executor checks");
  }
  findings.assumed.insert(findings.assumed.end(), gaps.begin(), gaps.end());
}

}  // namespace ppc
