#include <fmt/format.h>

#include "cli/commands.h"
#include "cli/estimates.h"
#include "cli/load.h"
#include "ppc/compiler/compare.h"
#include "ppc/compiler/simulate.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {
namespace {

double Microseconds(int64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1000; }
std::string Percent(double share) { return fmt::format("{:.2f}%", 100 * share); }

Json Totals(const Simulation& simulation) {
  return {{"step_time_us", Microseconds(simulation.step_time)},
          {"bubble", simulation.Bubble(simulation.step_time)},
          {"span_us", Microseconds(simulation.span)},
          {"bubble_by_span", simulation.Bubble(simulation.span)},
          {"issued_step_time_us", Microseconds(simulation.issued_time)},
          {"time_us", SharesAsJson(simulation.shares)},
          {"peak_bytes", simulation.PeakBytes()},
          {"peak_activation_bytes", simulation.PeakActivationBytes()}};
}

void ReportSimulation(const Simulation& simulation, Report& report) {
  const auto line = [&](std::string_view name, int64_t time, std::string_view meaning) {
    report.text += fmt::format("{:<10}{:>12}   bubble {:>6}   {}\n", name, TimeSpan(time),
                               Percent(simulation.Bubble(time)), meaning);
  };
  line("step time", simulation.step_time, "of the passes, end to end");
  line("span", simulation.span, "the longest of any rank, from its first start to its last end");
  line("as issued", simulation.issued_time,
       "the whole step, with its collectives and the optimizer");
  report.text += fmt::format("{:<10}{}\n", "of that", DescribeShares(simulation));
  constexpr std::string_view kRow = "{:>4}{:>13}{:>14}{:>14}{:>14}{:>10}{:>14}\n";
  report.text += "\n" + fmt::format(kRow, "rank", "busy", "peak memory", "activations",
                                    "parameters", "messages", "sent");
  report.fields.update(Totals(simulation));
  for (size_t index = 0; index < simulation.ranks.size(); ++index) {
    const Simulation::Rank& rank = simulation.ranks[index];
    report.text += fmt::format(kRow, index, TimeSpan(rank.busy), ByteSize(rank.peak_bytes),
                               ByteSize(rank.peak_activation_bytes), ByteSize(rank.parameter_bytes),
                               Grouped(rank.messages_sent), ByteSize(rank.bytes_sent));
    report.fields["ranks"].push_back({{"rank", index},
                                      {"busy_us", Microseconds(rank.busy)},
                                      {"span_us", Microseconds(rank.span)},
                                      {"peak_bytes", rank.peak_bytes},
                                      {"peak_activation_bytes", rank.peak_activation_bytes},
                                      {"parameter_bytes", rank.parameter_bytes},
                                      {"messages_sent", rank.messages_sent},
                                      {"bytes_sent", rank.bytes_sent}});
  }
}

void ReportComparison(const std::vector<Comparison>& rows, Report& report) {
  constexpr std::string_view kRow = "{:<16}{:>11}{:>13}{:>9}{:>13}{:>14}{:>14}  {}\n";
  report.text += fmt::format(kRow, "schedule", "stages/rank", "step time", "bubble", "as issued",
                             "peak memory", "activations", "fits");
  const Comparison* fastest = nullptr;
  for (const Comparison& row : rows) {
    Json entry = {{"schedule", row.schedule}, {"fits", row.fits}};
    if (const std::optional<Simulation>& result = row.simulation) {
      report.text +=
          fmt::format(kRow, row.schedule, row.stages_per_rank, TimeSpan(result->step_time),
                      Percent(result->Bubble(result->step_time)), TimeSpan(result->issued_time),
                      ByteSize(result->PeakBytes()), ByteSize(result->PeakActivationBytes()),
                      row.fits ? "yes" : "no");
      entry["stages_per_rank"] = row.stages_per_rank;
      entry.update(Totals(*result));
      if (row.fits &&
          (fastest == nullptr || result->issued_time < fastest->simulation->issued_time)) {
        fastest = &row;
      }
    } else {
      report.text += fmt::format("{:<16}{}\n", row.schedule, Printable(row.obstacle));
      entry["obstacle"] = row.obstacle;
    }
    report.fields["schedules"].push_back(entry);
  }
  report.fields["fastest"] = fastest ? Json(fastest->schedule) : Json();
  report.text +=
      fastest ? fmt::format("\nfastest that fits: schedule {{ kind: {} }}{}\n", fastest->schedule,
                            fastest->own_partition ? ", with `partition` removed" : "")
              : "\nno schedule fits\n";
}

void Compare(std::string content, const SimulateArguments& arguments, Report& report) {
  std::variant<ModelFile, PlanFile> input = ParseModelOrPlan(std::move(content), arguments.file);
  if (const PlanFile* file = std::get_if<PlanFile>(&input)) {
    input = ModelFile{file->plan->model, ModelSourceOf(*file)};
  }
  const ModelFile& model = std::get<ModelFile>(input);
  AnalyzeModel(model.model, model.source, report.diagnostics);
  report.diagnostics.Append(VerifyDeclarations(model));
  if (report.diagnostics.ok()) {
    ReportComparison(CompareSchedules(model, WithProgress(arguments.compile)), report);
  }
}

}  // namespace

void SimulateCommand(const SimulateArguments& arguments, Report& report) {
  report.input = arguments.file;
  std::string content = ReadFile(arguments.file, limits::kPlanFileBytes);
  if (arguments.compare) return Compare(std::move(content), arguments, report);
  const CompiledVerdict loaded = LoadPlan(std::move(content), arguments.file, arguments.compile);
  if (!IsRunnable(loaded)) throw Error(loaded.diagnostics);
  report.diagnostics = AsWarnings(loaded);
  ReportSimulation(Simulate(*loaded.judged), report);
  report.fields["estimated"] = loaded.judged->model.has_estimate();
  if (loaded.judged->model.has_estimate()) report.text += "\nTimes and bytes are estimated.\n";
  if (loaded.search) report.text += fmt::format("\nAUTO: {}\n", DescribeSearch(*loaded.search));
}

}  // namespace ppc::tools
