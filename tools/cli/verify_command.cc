#include <fmt/format.h>

#include "cli/commands.h"
#include "ppc/driver/driver.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"
#include "ppc/verifier/verify_trace.h"

namespace ppc::tools {
namespace {

bool HasScheduleName(const std::string& path) {
  const std::string extension = std::filesystem::path(path).extension();
  return extension == ".csv" || extension == ".CSV" || extension == ".tsv";
}

Findings VerifyFile(const std::string& path, const VerifyOptions& options) {
  try {
    if (std::error_code absent; std::filesystem::is_directory(path, absent))
      return VerifyTrace(ReadTrace(path), options);
    if (IsRankFileName(std::filesystem::path(path).filename())) {
      throw Error(Code::kBadInput, fmt::format("`{}` is only one rank's part of a trace", path),
                  "give the trace's folder");
    }
    if (path.ends_with(".py") || path.ends_with(".sh")) {
      throw Error(Code::kBadInput,
                  fmt::format("`{}` is a script, and not a plan, a schedule or a trace", path),
                  "to check a script, put `ppc dry-run --` before the command that launches it");
    }
    std::string content =
        ReadFile(path, HasScheduleName(path) ? limits::kScheduleFileBytes : limits::kPlanFileBytes);
    if (IsSchedule(path, content)) return VerifyTable(ParseScheduleCsv(content, path), options);
    return Verify(ParsePlan(std::move(content), path), options);
  } catch (const Error& error) {
    const std::span<const Diagnostic> faults = error.diagnostics().all();
    if (faults.size() != 1 || !faults[0].locations.empty()) return {error.diagnostics()};
    Findings findings;
    findings.diagnostics.Add(faults[0]).At({path});
    return findings;
  }
}

}  // namespace

bool IsSchedule(const std::string& path, std::string_view content) {
  return HasScheduleName(path) || LooksLikeScheduleCsv(content);
}

std::string ListFindings(const Findings& findings) {
  std::string text;
  for (const std::string& line : findings.proved)
    text += fmt::format("  proved: {}\n", Printable(line));
  for (const std::string& line : findings.estimated)
    text += fmt::format("  estimated: {}\n", Printable(line));
  for (const std::string& line : findings.assumed)
    text += fmt::format("  assumed: {}\n", Printable(line));
  return text;
}

void VerifyCommand(const VerifyArguments& arguments, Report& report) {
  const bool several = arguments.files.size() > 1;
  if (!several) report.input = arguments.files[0];
  for (const std::string& path : arguments.files) {
    const Findings findings = VerifyFile(path, arguments.options);
    const bool ok = findings.diagnostics.ok();
    report.diagnostics.Append(findings.diagnostics);
    if (ok) report.text += fmt::format("{}: verified\n{}", Printable(path), ListFindings(findings));
    if (!ok && several)
      report.text += fmt::format("{}: {}\n", Printable(path),
                                 Count(findings.diagnostics.error_count(), "error"));
    const Json facts = {{"proved", findings.proved},
                        {"estimated", findings.estimated},
                        {"assumed", findings.assumed}};
    if (!several) report.fields.update(facts);
    Json entry = {{"file", path}, {"ok", ok}, {"errors", findings.diagnostics.error_count()}};
    entry.update(facts);
    report.fields["files"].push_back(entry);
  }
}

}  // namespace ppc::tools
