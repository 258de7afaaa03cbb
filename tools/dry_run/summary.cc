#include "dry_run/summary.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "ppc/schemas/text.h"
#include "ppc/verifier/trace_wording.h"

namespace ppc::tools {
namespace {

constexpr size_t kMostLines = 5;

// A script that trains alone counts as rank 0.
int RankOf(const ProcessFacts& process) { return process.rank.value_or(0); }

std::string Name(const Facts& facts, const ProcessFacts& process) {
  if (process.rank) return fmt::format("rank {}", *process.rank);
  return facts.ranks == 0 ? "the script" : "a process that is no rank";
}

// What follows the last step, or a script that takes none, is in no step.
std::string When(const Facts& facts, const ProcessFacts& process, int step) {
  const bool ran_its_course = facts.status == 0 || facts.stop == Stop::kSteps;
  if (!ran_its_course || step <= process.steps_done) return fmt::format(", in step {}", step);
  return process.steps_done == 0 ? "" : fmt::format(", after step {}", process.steps_done);
}

const ProcessFacts* Fullest(const Facts& facts) {
  const ProcessFacts* fullest = nullptr;
  const auto order = [](const ProcessFacts& each) {
    return std::pair(-each.memory->bytes, each.rank.value_or(INT32_MAX));
  };
  for (const ProcessFacts& each : facts.processes) {
    if (each.memory && (fullest == nullptr || order(each) < order(*fullest))) fullest = &each;
  }
  return fullest;
}

std::string DescribeParts(const MemoryPeak& peak) {
  std::vector<std::string> parts;
  for (const auto& [name, bytes] : peak.parts) {
    if (bytes > 0) parts.push_back(fmt::format("{} {}", name, ByteSize(bytes)));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::optional<Diagnostic> FindOverrun(const Facts& facts, int64_t limit) {
  std::vector<const ProcessFacts*> over;
  for (const ProcessFacts& each : facts.processes) {
    if (each.overrun) over.push_back(&each);
  }
  if (over.empty()) return std::nullopt;
  const ProcessFacts& first = *std::ranges::min(over, {}, [](const ProcessFacts* each) {
    return std::pair(each->overrun->step, each->rank.value_or(INT32_MAX));
  });
  const Overrun& overrun = *first.overrun;
  const std::string who = Name(facts, first);
  Diagnostic error{.code = Code::kOutOfMemory};
  error.message = fmt::format("{} asks for {} with {} in use, but its device has {}", who,
                              ByteSize(overrun.requested), ByteSize(overrun.live), ByteSize(limit));
  error.At(LocateStack(overrun.frames, who + When(facts, first, overrun.step)))
      .With({{"rank", RankOf(first)},
             {"step", overrun.step},
             {"requested_bytes", overrun.requested},
             {"limit_bytes", limit}})
      .Note(DescribeCallers(RankOf(first), overrun.frames));
  if (first.memory) {
    error.witness.emplace_back("peak_bytes", first.memory->bytes);
    error.Note(fmt::format("it would need {} at its peak: {}", ByteSize(first.memory->bytes),
                           DescribeParts(*first.memory)));
  }
  std::set<int> others;
  for (const ProcessFacts* each : over) {
    if (each->rank && each->rank != first.rank) others.insert(*each->rank);
  }
  if (!others.empty()) {
    error.Note("memory also runs out on " +
               DescribeRanks(std::vector(others.begin(), others.end())));
  }
  return error.Help(
      "use smaller microbatches, recompute activations, or shard the model and its optimizer "
      "over more devices");
}

// PyTorch's allocator keeps what it once had, so the peaks of ranks on one device add up.
std::optional<Diagnostic> FindCrowdedDevice(const Facts& facts, int64_t limit) {
  std::map<std::string, std::map<int, int64_t>> peaks;  // by device and rank
  for (const ProcessFacts& each : facts.processes) {
    if (!each.memory || !each.rank) continue;
    for (const auto& [device, bytes] : each.memory->devices)
      peaks[device][*each.rank] = std::max(peaks[device][*each.rank], bytes);
  }
  for (const auto& [device, by_rank] : peaks) {
    int64_t total = 0;
    std::vector<int> ranks;
    for (const auto& [rank, bytes] : by_rank) {
      total += bytes;
      ranks.push_back(rank);
    }
    if (total <= limit || ranks.size() < 2) continue;
    return Diagnostic{
        .code = Code::kOutOfMemory,
        .message = fmt::format("{} together put {} on {}, which has {}", DescribeRanks(ranks),
                               ByteSize(total), Printable(device), ByteSize(limit)),
        .witness = {{"rank", ranks[1]}, {"peak_bytes", total}, {"limit_bytes", limit}},
        .help = "call torch.cuda.set_device(local_rank) first, and give torch.load a map_location"};
  }
  return std::nullopt;
}

}  // namespace

std::string DescribePlace(const Place& place) {
  if (place.first.empty()) return "an unknown line";
  if (place.first.find("-packages/") != std::string::npos)
    return BriefLocation({{place.first, place.second}});
  return fmt::format("{}:{}", place.first, place.second);
}

void CheckDeviceMemory(const Facts& facts, int64_t limit, Findings& findings) {
  findings.assumed.emplace_back(
      "the peak is that of live tensors: the CUDA context, NCCL's buffers and fragmentation are "
      "not counted");
  if (limit == 0) {
    findings.assumed.emplace_back(
        "the peak fits: no limit on memory was checked, for want of --device or --memory-gib");
    return;
  }
  std::optional<Diagnostic> overrun = FindOverrun(facts, limit);
  if (!overrun) overrun = FindCrowdedDevice(facts, limit);
  if (overrun) {
    findings.diagnostics.Add(std::move(*overrun));
    return;
  }
  const ProcessFacts* fullest = Fullest(facts);
  if (fullest == nullptr) return;
  const MemoryPeak& peak = *fullest->memory;
  if (facts.stop == Stop::kSteps && facts.steps_done == 1) {
    findings.assumed.emplace_back(
        "later steps fit too, though they also hold the state that an optimizer makes in the "
        "first; give --steps 2 to check that");
  } else if (peak.bytes <= limit) {
    findings.proved.push_back(fmt::format("live tensors fit in a device's {}", ByteSize(limit)));
  }
  if (peak.bytes <= limit / 10 * 9) return;
  const std::string who = Name(facts, *fullest);
  findings.diagnostics
      .Add({.severity = peak.bytes > limit ? Severity::kError : Severity::kWarning,
            .code = Code::kOutOfMemory,
            .message =
                fmt::format("{} peaks at {}, which is {:.0f}% of its device's {}", who,
                            ByteSize(peak.bytes), 100.0 * peak.bytes / limit, ByteSize(limit))})
      .At(LocateStack(peak.frames, who + When(facts, *fullest, peak.step)))
      .With({{"rank", RankOf(*fullest)}, {"peak_bytes", peak.bytes}, {"limit_bytes", limit}})
      .Note("the CUDA context, NCCL's buffers and fragmentation come on top of that")
      .Help("leave more room, as with smaller microbatches");
}

void ReportPeak(const Facts& facts, int64_t limit, Report& report) {
  const ProcessFacts* fullest = Fullest(facts);
  std::vector<int64_t> by_rank(std::max(facts.ranks, fullest == nullptr ? 0 : 1));
  for (const ProcessFacts& each : facts.processes) {
    if (!each.memory || (!each.rank && facts.ranks > 0)) continue;
    by_rank[RankOf(each)] = std::max(by_rank[RankOf(each)], each.memory->bytes);
  }
  report.fields.update({{"peak_bytes", fullest == nullptr ? 0 : fullest->memory->bytes},
                        {"peak", nullptr},
                        {"rank_peak_bytes", by_rank},
                        {"memory_limit_bytes", limit == 0 ? Json() : Json(limit)}});
  if (fullest == nullptr) return;
  const MemoryPeak& peak = *fullest->memory;
  Json& fields = report.fields["peak"] = {{"rank", RankOf(*fullest)},
                                          {"step", peak.step},
                                          {"parts", Json::object()},
                                          {"lines", Json::array()}};
  for (const auto& [name, bytes] : peak.parts) fields["parts"][name] = bytes;
  for (const auto& [file, line, bytes] : peak.lines)
    fields["lines"].push_back({{"file", file}, {"line", line}, {"bytes", bytes}});
  if (peak.bytes == 0) {
    report.text += "peak memory: no tensor was on a device\n";
    return;
  }
  report.text += fmt::format(
      "peak memory: {}{}{}{}{}\n  {}\n", ByteSize(peak.bytes),
      limit == 0 ? "" : " of " + ByteSize(limit),
      facts.ranks == 0 ? "" : ", on " + Name(facts, *fullest), When(facts, *fullest, peak.step),
      peak.frames.empty() ? "" : ", at " + Printable(DescribePlace(PlaceOf(peak.frames))),
      Printable(DescribeParts(peak)));
  for (const auto& [file, line, bytes] :
       std::span(peak.lines).first(std::min(peak.lines.size(), kMostLines))) {
    report.text +=
        fmt::format("  {:>11} from {}\n", ByteSize(bytes), Printable(DescribePlace({file, line})));
  }
}

void ReportReads(const Facts& facts, Report& report) {
  Json& fields = report.fields["stand_in_reads"] = Json::array();
  if (facts.reads.empty()) return;
  report.text += "stand-in values were read here; real ones may take another branch:\n";
  for (const auto& [key, read] : facts.reads) {
    const auto& [place, what] = key;
    std::set<int> distinct;
    for (const ProcessId id : read.processes) {
      if (facts.processes[id].rank || facts.ranks == 0)
        distinct.insert(RankOf(facts.processes[id]));
    }
    const std::vector ranks(distinct.begin(), distinct.end());
    fields.push_back(
        {{"file", place.first}, {"line", place.second}, {"what", what}, {"ranks", ranks}});
    std::string line = fmt::format("{}: {}", DescribePlace(place), what);
    if (!read.frames.empty() && PlaceOf({read.frames[0]}) != place)
      line += fmt::format(", in {} ({})", read.frames[0].function, BriefLocation({read.frames[0]}));
    if (facts.ranks > 1 && !ranks.empty())
      line += ", on " + (std::ssize(ranks) == facts.ranks ? "all ranks" : DescribeRanks(ranks));
    report.text += fmt::format("  {}\n", Printable(line));
  }
}

}  // namespace ppc::tools
