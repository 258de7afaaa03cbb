#include <fmt/format.h>

#include "cli/commands.h"
#include "cli/load.h"
#include "common/paths.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"
#include "ppc/verifier/verify_schedule.h"

namespace ppc::tools {
namespace {

ScheduleTable ReadComputeOrder(const std::string& path) {
  std::string name = path;
  for (char& c : name) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  if (v1::Schedule::Kind kind{};
      v1::Schedule::Kind_Parse(name, &kind) && !std::filesystem::exists(path)) {
    throw Error(Code::kBadInput, "--schedule takes a CSV file, not the name of a schedule",
                fmt::format("write schedule {{ kind: {} }} in the model", name));
  }
  ScheduleTable table = ParseScheduleCsv(ReadFile(path, limits::kScheduleFileBytes), path);
  Findings findings = VerifyComputeOrder(table, Runtime::kPpc);
  if (!findings.diagnostics.ok()) throw Error(std::move(findings.diagnostics));
  return table;
}

void ReportSearch(const SearchReport& search, Report& report) {
  report.text += fmt::format("  {}\n", DescribeSearch(search));
  report.fields["search"] = {{"step_time_us", static_cast<double>(search.step_time) / 1000},
                             {"lower_bound_us", static_cast<double>(search.lower_bound) / 1000},
                             {"gap", search.Gap()},
                             {"optimal", search.proved_optimal},
                             {"layouts_tried", search.layouts_tried}};
}

void Write(const Plan& plan, const std::optional<SearchReport>& search,
           const CompileArguments& arguments, Report& report) {
  WritePlan(plan, arguments.output);
  int64_t operations = 0;
  for (const RankProgram& list : plan.program(Role::kTrain)) operations += std::ssize(list.ops);
  const auto microbatches = static_cast<int64_t>(plan.model.batch().accumulation());
  const std::string schedule =
      arguments.schedule.empty()
          ? std::string(v1::Schedule::Kind_Name(plan.model.schedule().kind()))
          : arguments.schedule;
  report.text += fmt::format(
      "wrote {}{}: {} with {} on {}, {}, {} a step\n", Printable(arguments.output),
      arguments.no_verify ? " (not verified)" : "", Printable(schedule),
      Count(static_cast<int>(plan.stages.size()), "stage"),
      Count(std::ssize(plan.program(Role::kTrain)), "pipeline rank"),
      Count(microbatches, "microbatch", "microbatches"), Count(operations, "operation"));
  report.fields.update({{"plan", arguments.output},
                        {"verified", !arguments.no_verify},
                        {"schedule", schedule},
                        {"microbatches", microbatches},
                        {"operations", operations}});
  for (const v1::Stage& stage : plan.stages) {
    report.fields["stages"].push_back({{"rank", stage.rank()}, {"layers", stage.layer_count()}});
  }
  if (search) ReportSearch(*search, report);
}

}  // namespace

void CompileCommand(CompileArguments arguments, Report& report) {
  report.input = arguments.model;
  const ModelFile model = ReadModel(arguments.model);
  EncodingFor(arguments.output);  // Refuse a bad name before the work.
  RefuseToOverwrite({arguments.model, arguments.schedule}, arguments.output, "-o");
  RequireWritable(arguments.output);
  if (arguments.compile.exact &&
      (model.model.schedule().kind() != v1::Schedule::AUTO || !arguments.schedule.empty())) {
    throw Error(Code::kBadInput, "--exact is for the search, but the schedule is not AUTO",
                "write schedule { kind: AUTO } in the model");
  }
  if (!arguments.schedule.empty()) {
    arguments.compile.schedule = ReadComputeOrder(arguments.schedule);
  }

  arguments.compile.model_path = Printable(PortablePath(arguments.model, arguments.output));
  const CompileOptions options = WithProgress(arguments.compile);
  if (arguments.no_verify) {
    const Compilation compiled = Compile(model, options);
    report.diagnostics.Append(compiled.diagnostics);
    if (compiled.file.plan) Write(*compiled.file.plan, compiled.search, arguments, report);
    return;
  }
  const CompiledVerdict verdict = CompileAndVerify(model, options, arguments.verify);
  report.diagnostics.Append(verdict.diagnostics);
  if (!verdict.plan) return;
  Write(verdict.plan->plan(), verdict.search, arguments, report);
  report.text += ListFindings(verdict);
  report.fields.update(
      {{"proved", verdict.proved}, {"estimated", verdict.estimated}, {"assumed", verdict.assumed}});
}

}  // namespace ppc::tools
