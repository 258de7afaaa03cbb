#include <fmt/format.h>

#include "cli/commands.h"
#include "cli/load.h"
#include "common/paths.h"
#include "export/perfetto.h"
#include "export/timeline_page.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"
#include "ppc/verifier/verify_schedule.h"

namespace ppc::tools {
namespace {

std::string TorchCsv(const Plan& plan, const std::string& output, Report& report) {
  const ScheduleTable table{
      .file = output,
      .rows = ComputeOrderOf(plan),
      .stages = static_cast<int>(plan.stages.size()),
      .microbatches = static_cast<int32_t>(
          AnalyzeModel(plan.model, {}, report.diagnostics)->sizes.accumulation)};
  // An order written by hand may suit ppc's executor and not PyTorch's.
  Findings on_torch = VerifyComputeOrder(table, Runtime::kTorch);
  if (!on_torch.diagnostics.ok()) throw Error(std::move(on_torch.diagnostics));
  return WriteScheduleCsv(table.rows);
}

// A plan keeps its model's schedule even where its order came from a CSV or an editor.
std::string ScheduleName(const Plan& plan) {
  const v1::Schedule::Kind kind = plan.model.schedule().kind();
  if (kind != v1::Schedule::AUTO) {
    const PlanFile named = Compile({plan.model, SourceMap("plan")}).file;
    if (!named.plan || ComputeOrderOf(*named.plan) != ComputeOrderOf(plan)) return "custom";
  }
  return v1::Schedule::Kind_Name(kind);
}

std::string Render(const ExportArguments& arguments, Report& report) {
  std::string content = ReadFile(arguments.file, limits::kPlanFileBytes);
  const std::string title = std::filesystem::path(arguments.file).filename();
  if (IsSchedule(arguments.file, content)) {
    if (arguments.to != "html") {
      throw Error(Code::kBadInput,
                  fmt::format("a schedule has no costs, so `{}` can only be exported to html",
                              arguments.file),
                  "make a plan of it with `ppc compile MODEL --schedule FILE`");
    }
    const ScheduleTable table = ParseScheduleCsv(content, arguments.file);
    const Findings checked = VerifyTable(table, {});
    report.diagnostics = AsWarnings(checked);
    return SchedulePage(title, table, checked);
  }
  const CompiledVerdict loaded = LoadPlan(std::move(content), arguments.file, {});
  if (!IsRunnable(loaded) && arguments.to != "html") throw Error(loaded.diagnostics);
  report.diagnostics = AsWarnings(loaded);
  if (!IsRunnable(loaded)) return FaultyPlanPage(title, *loaded.judged, loaded);
  if (arguments.to == "torch-csv") return TorchCsv(*loaded.judged, arguments.output, report);
  const Simulation simulation = Simulate(*loaded.judged, true);
  if (arguments.to != "html") return PerfettoTimeline(simulation);
  return TimelinePage(title, ScheduleName(*loaded.judged), *loaded.judged, simulation, loaded);
}

}  // namespace

void ExportCommand(const ExportArguments& arguments, Report& report) {
  report.input = arguments.file;
  RefuseToOverwrite({arguments.file}, arguments.output, "-o");
  WriteFile(arguments.output, Render(arguments, report));
  report.text = fmt::format("wrote {}\n", Printable(arguments.output));
  report.fields["output"] = arguments.output;
}

}  // namespace ppc::tools
