// `ppc run`: rehearses a plan on real ranks, with stand-in layers.
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/integer_options.h"
#include "common/paths.h"
#include "common/report.h"
#include "common/usage_error.h"
#include "ppc/schemas/text.h"
#include "rehearsal.h"

namespace ppc::tools {
namespace {

using std::chrono::milliseconds;

struct Arguments {
  std::string plan;
  std::optional<int> nproc;
  int64_t steps = 3;
  double timeout = 120;
  std::string device = "auto";
  std::optional<std::string> trace;

  milliseconds Timeout() const { return milliseconds(static_cast<int64_t>(timeout * 1000)); }
};

// Returns false if it only had to show the help.
bool Parse(int argc, char** argv, Arguments& arguments, Report& report) {
  CLI::App app("Rehearse a plan with stand-in stages, whose messages are checked on arrival.",
               "ppc run");
  std::string format;
  app.add_option("plan", arguments.plan, "The plan; it is verified first")->required();
  app.add_option("--nproc", arguments.nproc,
                 "Start this many ranks here. Without it, run under torchrun, srun or mpirun")
      ->check(WholeNumber(1024));
  app.add_option("--steps", arguments.steps, "Training steps")
      ->check(WholeNumber(10'000'000))
      ->capture_default_str();
  app.add_option("--timeout", arguments.timeout, "Seconds that a rank may go without progress")
      ->check(CLI::Range(0.1, 1e6).description(""))
      ->capture_default_str();
  app.add_option("--device", arguments.device, "auto, cpu, cuda or cuda:N")->capture_default_str();
  app.add_option("--trace", arguments.trace, "Write a Perfetto timeline of all ranks to this file");
  app.add_option("--format", format, "How to report")
      ->check(CLI::IsMember({"text", "json", "sarif", "github"}));
  ReadIntegersAsDecimal(app);
  try {
    app.parse(argc, argv);
    if (std::isnan(arguments.timeout)) throw CLI::ValidationError("--timeout", "not a number");
    return true;
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) throw UsageError(app, error);
    report.fields["help"] = report.text = app.help();
    return false;
  }
}

VerifiedPlan VerifyFor(const std::string& path, int world) {
  Verdict verdict = Verify(ReadPlan(path), {.world_size = world});
  if (!verdict.plan) throw Error(std::move(verdict.diagnostics));
  return *std::move(verdict.plan);
}

void Describe(const RehearsalResult& result, const Launch& launch, at::Device device,
              Report& report) {
  std::vector<double> times = result.step_milliseconds;
  std::ranges::sort(times);
  const double median = times[times.size() / 2];
  const char* transport = device.is_cpu() ? "Gloo" : "NCCL";
  report.fields = {
      {"rank", launch.rank},   {"world_size", launch.world},      {"transport", transport},
      {"steps", times.size()}, {"eval_steps", result.eval_steps}, {"median_step_ms", median}};
  report.text = fmt::format(
      "rehearsed {}{} on {} over {}\n"
      "  every message, reduction and collective arrived as it was sent\n"
      "  median training step: {:.1f} ms\n",
      Count(std::ssize(times), "training step"),
      result.eval_steps > 0 ? " and " + Count(result.eval_steps, "evaluation step") : "",
      Count(launch.world, "rank"), transport, median);
}

void RunRank(const Arguments& arguments, const VerifiedPlan& plan, const Launch& launch,
             Report& report) {
  ExecutorOptions options{.device = ChooseDevice(arguments.device, launch.local_rank),
                          .timeout = arguments.Timeout(),
                          .startup_timeout = arguments.Timeout()};
  // Ranks that we started ourselves are sure to arrive, however busy the machine is.
  if (arguments.nproc) options.startup_timeout += std::chrono::minutes(2);
  try {
    const Rendezvous rendezvous = Connect(launch, options.startup_timeout);
    Describe(Rehearse(plan, rendezvous, options, arguments.steps, arguments.trace), launch,
             options.device, report);
  } catch (const c10::Error& error) {
    throw Error(Code::kRunFailed,
                fmt::format("rank {} failed: {}", launch.rank, error.what_without_backtrace()));
  }
  if (launch.rank != 0) report.text.clear();
}

// Every fault reaches rank 0, so it alone reports.
int RunLocalRank(const Arguments& arguments, const VerifiedPlan& plan, const Launch& launch,
                 Format format) {
  if (launch.rank == 0) {
    return RunAndFinish(format, [&](Report& report) {
      report.input = arguments.plan;
      RunRank(arguments, plan, launch, report);
    });
  }
  try {
    Report unused;
    RunRank(arguments, plan, launch, unused);
    return 0;
  } catch (const Error&) {
    return 1;
  }
}

void RunLocally(const Arguments& arguments, Format format) {
  const VerifiedPlan plan = VerifyFor(arguments.plan, *arguments.nproc);
  const std::vector<RankExit> exits = RunLocalRanks(*arguments.nproc, [&](const Launch& launch) {
    return RunLocalRank(arguments, plan, launch, format);
  });
  if (exits[0].signal != 0) {
    Diagnostics faults;
    for (int rank = 0; rank < std::ssize(exits); ++rank) {
      if (exits[rank].signal == 0) continue;
      faults
          .Error(Code::kRunFailed, fmt::format("rank {} was ended by a signal: {}", rank,
                                               strsignal(exits[rank].signal)))
          .With({{"rank", rank}});
    }
    throw Error(std::move(faults));
  }
  std::exit(exits[0].status != 0 || std::ranges::all_of(exits, &RankExit::ok) ? exits[0].status
                                                                              : 1);
}

Launch ReadLaunchOrSuggestNproc() {
  try {
    return ReadLaunch();
  } catch (const Error& error) {
    const Diagnostic& fault = error.diagnostics().all().front();
    throw Error(fault.code, fault.message,
                fault.help + "; or pass --nproc N to start N ranks here");
  }
}

void Run(int argc, char** argv, Format format, Report& report) {
  Arguments arguments;
  if (!Parse(argc, argv, arguments, report)) return;
  report.input = arguments.plan;
  if (arguments.trace) RefuseToOverwrite({arguments.plan}, *arguments.trace, "--trace");
  if (arguments.nproc) return RunLocally(arguments, format);
  const Launch launch = ReadLaunchOrSuggestNproc();
  RunRank(arguments, VerifyFor(arguments.plan, launch.world), launch, report);
}

}  // namespace
}  // namespace ppc::tools

int main(int argc, char** argv) {
  namespace tools = ppc::tools;
  const tools::Format format = tools::RequestedFormat(argc, argv);
  return tools::RunAndFinish(
      format, [&](tools::Report& report) { tools::Run(argc, argv, format, report); });
}
