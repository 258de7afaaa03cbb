#include "model/resolve_sizes.h"

#include <fmt/format.h>

#include <algorithm>

#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/explanation.h"
#include "ppc/schemas/job.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/model_sizes.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

// The positive multiples of `unit` on either side of `value`.
std::vector<int64_t> NearestMultiples(int64_t value, int64_t unit) {
  std::vector<int64_t> nearest;
  if (value >= unit) nearest.push_back(value / unit * unit);
  if (value % unit != 0) nearest.push_back(SaturatingMultiply(value / unit + 1, unit));
  return nearest;
}

std::string Alternatives(const std::vector<int64_t>& numbers) {
  std::vector<std::string> words(numbers.size());
  std::ranges::transform(numbers, words.begin(), [](int64_t n) { return std::to_string(n); });
  return JoinWords(words, "or");
}

int64_t NearestDivisor(int64_t whole, int64_t wanted) {
  int64_t best = 1;
  for (int64_t divisor = 2; divisor <= whole; ++divisor) {
    if (whole % divisor == 0 && std::abs(divisor - wanted) < std::abs(best - wanted)) {
      best = divisor;
    }
  }
  return best;
}

int64_t ReplicaDevices(const Sizes& sizes) {
  return SaturatingMultiply(SaturatingMultiply(sizes.pp, sizes.tp), sizes.cp);
}

std::string DescribeAxes(const Sizes& sizes, bool with_data) {
  std::string text = fmt::format("pipeline {}", sizes.pp);
  if (sizes.tp > 1) text += fmt::format(" x tensor {}", sizes.tp);
  if (sizes.cp > 1) text += fmt::format(" x context {}", sizes.cp);
  if (with_data) text += fmt::format(" x data {}", sizes.dp);
  return text;
}

// Changes of one axis that make the axes fit the world.
std::vector<std::string> AxisRemedies(const Sizes& sizes) {
  const int64_t replica = ReplicaDevices(sizes);
  if (sizes.world() % replica == 0) {
    return {fmt::format("set cluster.data to {}", sizes.world() / replica)};
  }
  std::vector<std::string> remedies;
  for (const auto& [name, size] :
       {std::pair{"pipeline", sizes.pp}, {"tensor", sizes.tp}, {"context", sizes.cp}}) {
    const int64_t others = replica / size;
    if (size == 1 || sizes.world() % others != 0) continue;
    remedies.push_back(
        fmt::format("set cluster.{} to {}", name, NearestDivisor(sizes.world() / others, size)));
  }
  return remedies;
}

void ReportAxes(const Sizes& sizes, bool data_given, const Location& where, Diagnostics& out) {
  const int64_t product = SaturatingMultiply(ReplicaDevices(sizes), data_given ? sizes.dp : 1);
  std::vector<std::string> remedies = AxisRemedies(sizes);
  remedies.push_back(fmt::format(
      "run on {} devices",
      Alternatives(data_given ? std::vector{product} : NearestMultiples(sizes.world(), product))));
  out.Error(Code::kWorldSizeMismatch,
            fmt::format("{} takes {}{}, but the cluster has {} ({} x {})",
                        DescribeAxes(sizes, data_given), data_given ? "" : "a multiple of ",
                        Count(product, "device"), Grouped(sizes.world()),
                        Count(sizes.nodes, "node"), Count(sizes.devices_per_node, "device")))
      .At(where)
      .With({{"world", sizes.world()}, {"axes_product", product}})
      .Help(JoinWords(remedies, "or"));
}

// All three batch sizes are given, and `sizes.dp` replicas do not fit them.
void ReportBatchProduct(int64_t global, const Sizes& sizes, const Location& where,
                        Diagnostics& out) {
  const int64_t per_replica = sizes.micro * sizes.accumulation;
  Diagnostic& error = out.Error(
      Code::kBatchMismatch,
      fmt::format("the global batch {} is not {} x {} x {} = {} (micro x accumulation x replicas)",
                  global, sizes.micro, sizes.accumulation, sizes.dp,
                  SaturatingMultiply(per_replica, sizes.dp)));
  error.At(where).With({{"global", global},
                        {"micro", sizes.micro},
                        {"accumulation", sizes.accumulation},
                        {"dp", sizes.dp}});
  std::vector<std::string> remedies;
  if (global % per_replica == 0) {
    const int64_t implied = global / per_replica;
    const std::string devices = Count(SaturatingMultiply(implied, ReplicaDevices(sizes)), "device");
    error.Note(fmt::format("these sizes imply {} ({}), but the job has {} ({})",
                           Count(implied, "replica"), devices, Count(sizes.dp, "replica"),
                           Count(sizes.world(), "device")));
    error.witness.emplace_back("implied_dp", implied);
    remedies.push_back("run on " + devices);
  }
  if (global % (sizes.micro * sizes.dp) == 0) {
    remedies.push_back(
        fmt::format("set batch.accumulation to {}", global / (sizes.micro * sizes.dp)));
  }
  remedies.push_back(
      fmt::format("set batch.global to {}", SaturatingMultiply(per_replica, sizes.dp)));
  error.Help(JoinWords(remedies, "or"));
}

// The global batch and one factor are given. Returns the other factor, or 0 after a fault.
int64_t DivideBatch(int64_t global, std::string_view factor_name, int64_t factor, int64_t dp,
                    const Location& where, Diagnostics& out) {
  const int64_t unit = factor * dp;
  if (global % unit == 0) return global / unit;
  out.Error(Code::kBatchMismatch,
            fmt::format("the global batch {} is not a multiple of {} x {} = {} ({} x replicas)",
                        global, factor, dp, unit, factor_name))
      .At(where)
      .With({{"global", global}, {std::string(factor_name), factor}, {"dp", dp}})
      .Help("set batch.global to " + Alternatives(NearestMultiples(global, unit)));
  return 0;
}

bool ResolveExperts(int64_t experts, const Location& where, Sizes& sizes, Diagnostics& out) {
  if (sizes.dp % experts == 0) {
    sizes.ep = experts;
    return true;
  }
  out.Error(Code::kWorldSizeMismatch,
            fmt::format("an expert axis of {} does not divide the {} of the data axis", experts,
                        Count(sizes.dp, "replica")))
      .At(where)
      .With({{"expert", experts}, {"dp", sizes.dp}})
      .Help(fmt::format("set cluster.expert to {}", NearestDivisor(sizes.dp, experts)));
  return false;
}

bool ResolveShards(const v1::Cluster& cluster, const Location& where, Sizes& sizes,
                   Diagnostics& out) {
  constexpr uint32_t kLastStage = 3;
  if (cluster.zero() > kLastStage || (cluster.zero() == 0 && cluster.shard() != 0)) {
    out.Error(Code::kBadInput, cluster.zero() == 0
                                   ? "cluster.shard is set, but cluster.zero is not"
                                   : fmt::format("cluster.zero is {}", cluster.zero()))
        .At(where)
        .Help(
            "set zero to 1 to shard the optimizer's state, 2 for the gradients too, or 3 for the "
            "weights too");
    return false;
  }
  if (cluster.zero() == 0) return true;
  const int64_t shard = cluster.shard() == 0 ? sizes.dp : cluster.shard();
  if (sizes.dp % shard != 0 || std::max(shard, sizes.ep) % std::min(shard, sizes.ep) != 0) {
    out.Error(Code::kWorldSizeMismatch,
              fmt::format("shards over {} do not fit a data axis of {}{}", Count(shard, "replica"),
                          sizes.dp, sizes.ep > 1 ? fmt::format(" with expert {}", sizes.ep) : ""))
        .At(where)
        .With({{"shard", shard}, {"dp", sizes.dp}})
        .Help(fmt::format("set cluster.shard to {}",
                          sizes.ep * NearestDivisor(sizes.dp / sizes.ep, shard / sizes.ep)));
    return false;
  }
  sizes.shard = shard;
  sizes.zero = shard > 1 ? cluster.zero() : 0;
  return true;
}

bool WithinLimit(uint64_t value, int64_t limit, std::string_view what, const Location& where,
                 Diagnostics& out) {
  if (value <= static_cast<uint64_t>(limit)) return true;
  out.Error(Code::kBadInput,
            fmt::format("{} is {}, past the limit of {}", what, value, Grouped(limit)))
      .At(where)
      .Help("check the number; docs/model-format.md lists the limits");
  return false;
}

bool BatchWithinLimits(uint64_t micro, uint64_t accumulation, const Location& where,
                       Diagnostics& out) {
  return WithinLimit(micro, limits::kMicrobatchRows, "the size of a microbatch", where, out) &&
         WithinLimit(accumulation, limits::kMicrobatches, "the number of microbatches", where, out);
}

}  // namespace

bool ResolveCluster(const v1::Cluster& cluster, const SourceMap& source, Sizes& sizes,
                    Diagnostics& out) {
  const Location where = source.Find("cluster", "cluster");
  if (cluster.nodes() == 0 || cluster.devices_per_node() == 0) {
    out.Error(Code::kBadInput,
              fmt::format("cluster.{} is not set, and the world size is never guessed",
                          cluster.nodes() == 0 ? "nodes" : "devices_per_node"))
        .At(where)
        .Help("write, for example, cluster { nodes: 1 devices_per_node: 8 pipeline: 2 }");
    return false;
  }
  if (!WithinLimit(uint64_t{cluster.nodes()} * cluster.devices_per_node(), limits::kWorldSize,
                   "the world size", where, out) ||
      !WithinLimit(cluster.pipeline(), limits::kPipelineRanks, "cluster.pipeline", where, out)) {
    return false;
  }
  sizes.nodes = cluster.nodes();
  sizes.devices_per_node = cluster.devices_per_node();
  sizes.pp = std::max(1U, cluster.pipeline());
  sizes.tp = std::max(1U, cluster.tensor());
  sizes.cp = std::max(1U, cluster.context());
  const int64_t remaining = std::max<int64_t>(1, sizes.world() / ReplicaDevices(sizes));
  sizes.dp = cluster.data() != 0 ? cluster.data() : remaining;
  if (SaturatingMultiply(ReplicaDevices(sizes), sizes.dp) == sizes.world()) {
    return ResolveExperts(std::max(1U, cluster.expert()), where, sizes, out) &&
           ResolveShards(cluster, where, sizes, out);
  }
  ReportAxes(sizes, cluster.data() != 0, where, out);
  sizes.dp = remaining;
  return false;
}

bool ResolveBatch(const v1::Batch& batch, bool replicas_known, const SourceMap& source,
                  Sizes& sizes, Diagnostics& out) {
  const Location where = source.Find("batch", "batch");
  if (batch.global() == 0 && batch.micro() == 0) {
    out.Error(Code::kBadInput, "neither batch.global nor batch.micro is set")
        .At(where)
        .Help("write, for example, batch { micro: 8 accumulation: 4 }");
    return false;
  }
  if (!WithinLimit(batch.global(), kMaxInt, "batch.global", where, out) ||
      !BatchWithinLimits(std::max(batch.micro(), batch.eval_micro()), batch.accumulation(), where,
                         out)) {
    return false;
  }
  const auto global = static_cast<int64_t>(batch.global());
  sizes.micro = static_cast<int64_t>(batch.micro());
  sizes.accumulation = std::max<int64_t>(1, static_cast<int64_t>(batch.accumulation()));
  if (global != 0 && replicas_known) {
    if (batch.micro() == 0) {
      sizes.micro = DivideBatch(global, "accumulation", sizes.accumulation, sizes.dp, where, out);
    } else if (batch.accumulation() == 0) {
      sizes.accumulation =
          std::max<int64_t>(1, DivideBatch(global, "micro", sizes.micro, sizes.dp, where, out));
    } else if (global != SaturatingMultiply(sizes.micro * sizes.accumulation, sizes.dp)) {
      ReportBatchProduct(global, sizes, where, out);
    }
  }
  sizes.eval_micro =
      batch.eval_micro() != 0 ? static_cast<int64_t>(batch.eval_micro()) : sizes.micro;
  if (sizes.micro == 0 || !BatchWithinLimits(sizes.micro, sizes.accumulation, where, out)) {
    return false;
  }
  return WithinLimit(SaturatingMultiply(sizes.micro * sizes.accumulation, sizes.dp), kMaxInt - 1,
                     "the global batch", where, out);
}

std::optional<Sizes> ResolveSizes(const v1::Model& model, const SourceMap& source,
                                  Diagnostics& out) {
  const int64_t errors = out.error_count();
  Sizes sizes;
  ResolveBatch(model.batch(), ResolveCluster(model.cluster(), source, sizes, out), source, sizes,
               out);
  return out.error_count() == errors ? std::optional(sizes) : std::nullopt;
}

void CheckWorldSize(const Sizes& sizes, int64_t world, const SourceMap& source, Diagnostics& out) {
  if (world == sizes.world()) return;
  out.Error(Code::kWorldSizeMismatch,
            fmt::format("the plan is for {} ({}), but the job has {}", Count(sizes.world(), "rank"),
                        DescribeAxes(sizes, true), Grouped(world)))
      .At(source.Find("cluster", "cluster"))
      .With({{"world", world}, {"planned_world", sizes.world()}})
      .Help(fmt::format("start {}, or change `cluster` and compile again",
                        Count(sizes.world(), "rank")));
  // Changing only the cluster is the obvious fix, so say what the batch sizes make of that.
  if (world < 1 || world > limits::kWorldSize || world % ReplicaDevices(sizes) != 0) return;
  Sizes started = sizes;
  started.nodes = 1;
  started.devices_per_node = world;
  started.dp = world / ReplicaDevices(sizes);
  ReportBatchProduct(sizes.global_batch(), started, source.Find("batch", "batch"), out);
}

constexpr Explanation about::kWorldSizeMismatch = {
    "The parallel axes do not multiply to the number of ranks",
    "pipeline x tensor x context x data must equal nodes x devices_per_node, and a plan must be "
    "started on exactly that many ranks. Otherwise some ranks wait for peers that do not exist. "
    "`ppc verify --world-size N` checks a plan against the launcher's count.",
    "cluster { nodes: 1 devices_per_node: 8 pipeline: 2 tensor: 3 }",
    "cluster { nodes: 1 devices_per_node: 8 pipeline: 2 tensor: 4 }"};

constexpr Explanation about::kBatchMismatch = {
    "The batch sizes do not multiply out",
    "global must equal micro x accumulation x the number of data replicas. Sizes that were worked "
    "out for another cluster fail this, and rounding them would change the training without a "
    "word. Give two of the three, and the third follows.",
    R"(cluster { nodes: 1 devices_per_node: 1 }
batch { global: 192 micro: 8 accumulation: 2 })",
    R"(cluster { nodes: 3 devices_per_node: 4 }
batch { global: 192 micro: 8 accumulation: 2 })"};

}  // namespace ppc
