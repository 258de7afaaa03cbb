#include "cli/dry_run_command.h"

#include <fmt/format.h>

#include <algorithm>

#include "cli/commands.h"
#include "dry_run/overflow.h"
#include "dry_run/summary.h"
#include "ppc/compiler/devices.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {
namespace {

int64_t MemoryLimit(const DryRunArguments& arguments) {
  double gibibytes = arguments.memory_gib;
  if (!arguments.device.empty()) {
    const Device* known = FindDevice(arguments.device);
    if (known == nullptr) {
      throw Error(Code::kBadInput, "ppc does not know the device " + Quoted(arguments.device),
                  fmt::format("give {}; or give --memory-gib in its place",
                              JoinWords(DeviceNames(), "or")));
    }
    if (gibibytes == 0) gibibytes = known->memory_gib;
  }
  return static_cast<int64_t>(gibibytes * (1 << 30));
}

Pass::Request FirstRequest(const DryRunArguments& arguments, int64_t limit) {
  return {.command = arguments.command,
          .settings = {{"device", {{"name", Lowered(arguments.device)}, {"memory_bytes", limit}}},
                       {"nodes", arguments.nodes},
                       {"devices_per_node", arguments.devices_per_node},
                       {"steps", arguments.steps},
                       {"overflow", nullptr}},
          .rules = {.steps = arguments.steps},
          .most_seconds = arguments.timeout_seconds};
}

std::string DescribeJob(const Facts& facts) {
  if (facts.ranks == 0) return "1 process";
  return fmt::format("{} on {}", Count(facts.ranks, "rank"), Count(facts.nodes, "node"));
}

void WarnOfOtherShape(const DryRunArguments& arguments, const Facts& facts, Diagnostics& out) {
  std::vector<std::string> unmet;
  if (arguments.nodes != 0 && arguments.nodes != facts.nodes)
    unmet.push_back(fmt::format("--nodes {}", arguments.nodes));
  if (arguments.devices_per_node != 0 &&
      int64_t{arguments.devices_per_node} * facts.nodes != std::max(facts.ranks, 1))
    unmet.push_back(fmt::format("--devices-per-node {}", arguments.devices_per_node));
  if (unmet.empty()) return;
  out.Warning(Code::kWorldSizeMismatch, fmt::format("the job ran as {}, in spite of {}",
                                                    DescribeJob(facts), JoinWords(unmet, "and")))
      .Help("the launcher's own flags come first; change them, or leave out these");
}

// The folder of a pass's logs is about to go. A diagnostic may point at the kept trace instead.
Diagnostic WithoutScratch(Diagnostic diagnostic, const std::string& scratch,
                          const std::string& kept) {
  for (Location& where : diagnostic.locations) {
    if (!kept.empty() && where.file.starts_with(scratch))
      where.file.replace(0, scratch.size(), kept);
  }
  std::erase_if(diagnostic.locations,
                [&](auto& where) { return where.file.empty() || where.file.starts_with(scratch); });
  return diagnostic;
}

class DryRun {
 public:
  explicit DryRun(const DryRunArguments& arguments)
      : arguments_(arguments),
        limit_(MemoryLimit(arguments)),
        first_(FirstRequest(arguments, limit_)),
        verdict_(Judge(first_, arguments.steps)),
        findings_(verdict_.findings) {
    const Facts& facts = first_.facts();
    if (facts.refusal) return;
    CheckDeviceMemory(facts, limit_, findings_);
    findings_.assumed.insert(findings_.assumed.end(), facts.assumed.begin(), facts.assumed.end());
    if (facts.ranks > 0 || findings_.diagnostics.ok())
      WarnOfOtherShape(arguments, facts, findings_.diagnostics);
    if (findings_.diagnostics.ok()) TryOverflow();
    if (!findings_.diagnostics.ok()) findings_.proved.clear();
  }

  void Write(Report& report) const {
    const Facts& facts = first_.facts();
    const Pass& shown = of_second_ ? *second_ : first_;
    const Verdict& verdict = of_second_ ? *of_second_ : verdict_;
    const std::string kept = verdict.has_logs ? arguments_.output : "";
    bool hinted = facts.reads.empty() || of_second_;
    for (Diagnostic each : findings_.diagnostics.all()) {
      if (IsDisagreement(each) && !std::exchange(hinted, true))
        each.Note("the job read stand-in values, and a branch on one of them may be the cause");
      each = WithoutScratch(std::move(each), shown.logs().folder(), kept);
      report.diagnostics.Add(WithoutScratch(std::move(each), first_.logs().folder(), ""));
    }
    if (findings_.diagnostics.ok()) {
      report.text = fmt::format("verified: {}, {}{}\n{}", DescribeJob(facts),
                                verdict_.cut_short ? "cut short after " : "",
                                Count(verdict_.steps, "step"), ListFindings(findings_));
    }
    report.fields.update({{"ranks", std::max<int>(facts.ranks, findings_.diagnostics.ok())},
                          {"nodes", facts.nodes},
                          {"steps", verdict_.steps},
                          {"cut_short", verdict_.cut_short || facts.stop == Stop::kTimedOut ||
                                            facts.stop == Stop::kInterrupted},
                          {"passes", second_ ? 2 : 1}});
    ReportPeak(facts, limit_, report);
    ReportReads(facts, report);
    report.fields.update({{"proved", findings_.proved}, {"assumed", findings_.assumed}});
    if (!kept.empty()) {
      KeepTrace(shown.logs(), DescribeOutcome(shown, verdict, arguments_.command), kept);
    } else if (!arguments_.output.empty()) {
      report.diagnostics.Warning(
          Code::kRunFailed,
          fmt::format("no trace was written to `{}`, since no rank has a log", arguments_.output));
    }
  }

 private:
  void TryOverflow() {
    std::optional<Pass::Request> request = PlanOverflow(first_, FirstRequest(arguments_, limit_));
    if (!request) return;
    const double left = std::max(arguments_.timeout_seconds - first_.seconds(), 1e-3);
    const bool by_option = arguments_.timeout_seconds > 0 && left < request->most_seconds;
    if (by_option) request->most_seconds = left;
    second_.emplace(*request);
    Verdict verdict = Judge(*second_, arguments_.steps);
    const std::optional<Stop> stop = second_->facts().stop;
    if (AddOverflow(first_, *second_, verdict, findings_)) {
      of_second_ = std::move(verdict);
    } else if (stop == Stop::kInterrupted || (stop == Stop::kTimedOut && by_option)) {
      findings_.diagnostics
          .Error(Code::kRunFailed,
                 fmt::format("the dry run {} in its second pass, where one rank's values overflow",
                             stop == Stop::kTimedOut ? "timed out" : "was interrupted"))
          .Note("the first pass found no fault")
          .Help("allow it more time, or give --steps N for a verdict on the first N steps");
    }
  }

  const DryRunArguments& arguments_;
  int64_t limit_;
  Pass first_;
  Verdict verdict_;  // of the first pass's calls alone
  Findings findings_;
  std::optional<Pass> second_;
  std::optional<Verdict> of_second_;  // if it shows a fault
};

}  // namespace

void DryRunCommand(const DryRunArguments& arguments, Report& report) {
  if (!arguments.output.empty()) RequireTraceFolder(arguments.output, arguments.command);
  CatchInterrupts();
  DryRun(arguments).Write(report);
}

}  // namespace ppc::tools
