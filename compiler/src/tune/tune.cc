#include "ppc/compiler/tune.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "estimate/passes.h"
#include "estimate/real.h"
#include "frontends/assembly.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"
#include "tune/best_first.h"
#include "tune/instructions.h"

namespace ppc {
namespace tune {
namespace {

using importer::Refuse;

// Null for none, and for AUTO.
const NamedSchedule* ChosenSchedule(const std::string& name) {
  if (name.empty()) return nullptr;
  return FindSchedule(v1::Schedule::Kind_Name(importer::ParseSchedule(name)));
}

v1::DType ChooseDtype(const Device& device, importer::Importer& reader) {
  const bool has_bf16 = device.HasBf16();
  if (reader.facts.dtype.value == v1::BF16 && !has_bf16)
    Refuse({}, fmt::format("the {} has no bf16", device.name), "give --dtype f16, or leave it out");
  if (reader.facts.dtype) return static_cast<v1::DType>(reader.facts.dtype.value);
  reader.Assume(
      fmt::format("training is in {}, with Adam's moments and master weights in f32 (--dtype)",
                  has_bf16 ? "bf16" : "f16"));
  return has_bf16 ? v1::BF16 : v1::F16;
}

Problem ReadProblem(const TuneRequest& request, importer::Importer& reader) {
  const ImportRequest& job = request.job;
  if (job.nodes * job.devices_per_node > limits::kWorldSize) {
    Refuse({},
           fmt::format("{} devices are past the limit of {}",
                       Grouped(job.nodes * job.devices_per_node), Grouped(limits::kWorldSize)),
           "check --nodes and --devices-per-node");
  }
  importer::ReadInputs(reader);
  v1::Cluster& cluster = *reader.result.model.mutable_cluster();
  cluster.set_nodes(job.nodes);
  cluster.set_devices_per_node(job.devices_per_node);
  const Device& device = importer::WriteDevice(reader);
  if (cluster.memory_bytes() == 0)
    Refuse({}, "nothing says how much memory a device has", "give --device, or --memory-gib");
  Problem problem{.model = reader.facts.architecture.value(),
                  .framework = request.framework,
                  .cluster = cluster,
                  .global_batch = job.global_batch,
                  .sequence_length = job.sequence_length,
                  .dtype = ChooseDtype(device, reader),
                  .device = &device,
                  .tflops = job.tflops,
                  .pipeline = job.pipeline,
                  .tensor = job.tensor,
                  .context = job.context,
                  .expert = job.expert,
                  .micro = job.micro_batch,
                  .zero = job.zero,
                  .schedule = ChosenSchedule(job.schedule),
                  .recomputes_all = job.recompute};
  estimate::Architecture& model = problem.model;
  if (!model.learned_positions || model.longest_sequence == 0)
    model.longest_sequence = std::max(model.longest_sequence, job.sequence_length);
  if (const auto misfit =
          estimate::FindMisfit({.model = &model, .sequence_length = job.sequence_length}))
    Refuse(model.where, misfit->message, misfit->help, misfit->code);
  if (model.experts > 0) reader.Assume("tokens are spread evenly over the experts");
  return problem;
}

std::string ChosenOptions(const Problem& problem) {
  std::vector<std::string> names;
  for (const auto& [name, value] : {std::pair{"--stages", problem.pipeline},
                                    {"--tensor", problem.tensor},
                                    {"--context", problem.context},
                                    {"--expert", problem.expert},
                                    {"--micro-batch", problem.micro},
                                    {"--zero", problem.zero.has_value()},
                                    {"--schedule", problem.schedule != nullptr}}) {
    if (value != 0) names.emplace_back(name);
  }
  return JoinWords(names, "and");
}

constexpr int kDoublings = 8;

// The first that fits of a series with at most four steps to each doubling; 0 if none does.
int64_t EnoughNodes(Problem problem) {
  const int64_t most = std::min(int64_t{problem.cluster.nodes()} << kDoublings,
                                limits::kWorldSize / problem.cluster.devices_per_node());
  for (uint64_t nodes = problem.cluster.nodes();;) {
    const uint64_t step = std::max<uint64_t>(1, std::bit_floor(nodes) / 4);
    nodes += step - nodes % step;
    if (std::cmp_greater(nodes, most)) return 0;
    problem.cluster.set_nodes(nodes);
    if (AnyFits(problem)) return static_cast<int64_t>(nodes);
  }
}

// Each changes one thing, and has been tried.
std::vector<std::string> FindRemedies(const Problem& problem) {
  std::vector<std::string> remedies;
  if (const std::string chosen = ChosenOptions(problem); !chosen.empty()) {
    const Problem open{problem.model,        problem.framework,       problem.cluster,
                       problem.global_batch, problem.sequence_length, problem.dtype,
                       problem.device,       problem.tflops};
    if (AnyFits(open)) remedies.push_back("without " + chosen);
  }
  if (const int64_t nodes = EnoughNodes(problem); nodes != 0)
    remedies.push_back(fmt::format("with --nodes {}", nodes));
  Problem other = problem;
  for (int i = 0; i < kDoublings && other.sequence_length >= 1024; ++i) {
    other.sequence_length /= 2;
    if (!AnyFits(other)) continue;
    remedies.push_back(fmt::format("with --seq-len {}", other.sequence_length));
    break;
  }
  other = problem;
  for (const Device& device : Devices()) {
    if (std::cmp_less_equal(device.UsableBytes(), other.cluster.memory_bytes())) continue;
    other.cluster.set_memory_bytes(device.UsableBytes());
    if (!AnyFits(other)) continue;
    remedies.push_back(
        fmt::format("in the {1} of --device {0}", device.name, ByteSize(device.UsableBytes())));
    break;
  }
  other = problem;
  other.framework = Framework::kPpc;
  if (problem.framework != Framework::kPpc && AnyFits(other))
    remedies.emplace_back("with --for ppc");
  return remedies;
}

void ExplainFailure(const Problem& problem, bool has_layouts, Diagnostics& out) {
  const int64_t world = int64_t{problem.cluster.nodes()} * problem.cluster.devices_per_node();
  if (!has_layouts) {
    const std::string chosen = ChosenOptions(problem);
    out.Error(chosen.empty() ? Code::kBatchMismatch : Code::kWorldSizeMismatch,
              fmt::format("no layout{} divides this model and a batch of {} over {}",
                          chosen.empty() ? "" : " with the given " + chosen,
                          Grouped(problem.global_batch), Count(world, "device")))
        .Note(
            "the axes must multiply to the devices; the data axis times the microbatch size must "
            "divide the batch, the tensor axis the heads, and the expert axis the experts")
        .Note(
            problem.framework == Framework::kMegatron
                ? "Megatron has ZeRO stages 0 and 1, and the schedules ONE_F_ONE_B and INTERLEAVED"
            : problem.framework == Framework::kDeepSpeed
                ? "DeepSpeed's config has only a pipeline and a data axis, and a pipeline takes "
                  "ONE_F_ONE_B with ZeRO stage 0 or 1"
                : "")
        .Help(chosen.empty() ? fmt::format("make --global-batch a multiple of {}", world)
                             : fmt::format("change {}, or leave that to the search", chosen));
    return;
  }
  const std::vector<std::string> remedies = FindRemedies(problem);
  const auto limit = static_cast<int64_t>(problem.cluster.memory_bytes());
  const int64_t parameters = estimate::CountParameters(problem.model);
  out.Error(Code::kOutOfMemory, fmt::format("by the estimates, no layout fits in {} on each of {}",
                                            ByteSize(limit), Count(world, "device")))
      .Note(fmt::format("{} with their gradients and Adam's state take at least {} on each",
                        Count(parameters, "parameter"),
                        ByteSize(estimate::Whole(16 * Real(parameters) / Real(world)))))
      .Note("offloading to the host was not tried")
      .With({{"limit_bytes", limit}})
      .Help(remedies.empty()
                ? "no single change was enough: give more nodes, and a larger --global-batch"
                : "it fits " + JoinWords(remedies, "or"));
}

std::string DescribeRecomputation(const Candidate& candidate) {
  const int all = candidate.MostBlocksInAStage();
  if (candidate.setting.training.method.recompute != estimate::Recomputation()) return "selective";
  if (candidate.recomputed == 0) return "none";
  return candidate.recomputed >= all ? "full" : fmt::format("{} of {}", candidate.recomputed, all);
}

FoundLayout Describe(const Problem& problem, const Timed& timed, uint64_t device_bytes) {
  const estimate::Training& training = timed.candidate.setting.training;
  FoundLayout layout{.model = ModelOf(problem, timed.candidate),
                     .expert = training.method.expert_parallel,
                     .zero = training.method.zero,
                     .sequence_parallel = training.method.sequence_parallel,
                     .recompute = DescribeRecomputation(timed.candidate),
                     .step_time = timed.time,
                     .ideal_time = 1e9 * estimate::StepFlops(training) / training.PeakFlops() /
                                   Real(training.sizes.world())};
  layout.model.mutable_estimate()->set_device_bytes(device_bytes);
  WriteInstructions(problem, timed.candidate, layout);
  return layout;
}

}  // namespace
}  // namespace tune

LayoutSearch FindLayouts(const TuneRequest& request) {
  Import read;
  importer::Importer reader{request.job, read};
  LayoutSearch search;
  try {
    const tune::Problem problem = tune::ReadProblem(request, reader);
    const tune::Outcome outcome =
        (request.exhaustive ? tune::SearchAll : tune::SearchBestFirst)(problem, request.count);
    if (outcome.best.empty()) tune::ExplainFailure(problem, outcome.has_layouts, read.diagnostics);
    for (const tune::Timed& timed : outcome.best)
      search.layouts.push_back(
          tune::Describe(problem, timed, read.model.estimate().device_bytes()));
    if (!outcome.best.empty() && !outcome.best[0].candidate.setting.training.KeepsScores())
      reader.Assume("attention is fused, and so keeps no score matrix");
    search.parameters = estimate::CountParameters(problem.model);
    search.simulated = outcome.simulated;
  } catch (const Error& error) {
    read.diagnostics.Append(error.diagnostics());
  }
  search.diagnostics = std::move(read.diagnostics);
  search.assumed = std::move(read.assumed);
  search.not_modelled = std::move(read.not_modelled);
  return search;
}

}  // namespace ppc
