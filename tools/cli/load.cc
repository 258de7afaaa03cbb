#include "cli/load.h"

#include <fmt/format.h>

#include <algorithm>

#include "ppc/schemas/text.h"

namespace ppc::tools {

bool IsRunnable(const Findings& findings) {
  return std::ranges::all_of(findings.diagnostics.all(), [](const Diagnostic& each) {
    return each.severity == Severity::kWarning || each.code == Code::kOutOfMemory ||
           (each.code >= Code::kArityMismatch && each.code <= Code::kGradientMismatch);
  });
}

Diagnostics AsWarnings(const Findings& findings) {
  Diagnostics warnings;
  for (const Diagnostic& each : findings.diagnostics.all()) {
    Diagnostic warning = each;
    warning.severity = Severity::kWarning;
    warnings.Add(std::move(warning));
  }
  return warnings;
}

CompiledVerdict LoadPlan(std::string content, const std::string& path,
                         const CompileOptions& options) {
  std::variant<ModelFile, PlanFile> input = ParseModelOrPlan(std::move(content), path);
  const ModelFile* model = std::get_if<ModelFile>(&input);
  CompiledVerdict loaded = model != nullptr
                               ? CompileAndVerify(*model, WithProgress(options))
                               : CompiledVerdict{Verify(std::get<PlanFile>(std::move(input)))};
  if (!loaded.judged || loaded.diagnostics.Has(Code::kBadInput)) throw Error(loaded.diagnostics);
  return loaded;
}

CompileOptions WithProgress(CompileOptions options) {
  if (options.effort == 1) return options;
  options.progress = [shown = 0](double done, int64_t step_time) mutable {
    const int tenths = static_cast<int>(done * 10);
    if (tenths <= shown) return;
    shown = tenths;
    fmt::print(stderr, "searching: {:3}%, best step so far {}\n", 10 * tenths, TimeSpan(step_time));
  };
  return options;
}

std::string DescribeSearch(const SearchReport& search) {
  if (search.proved_optimal) {
    return fmt::format("step time {}, which is optimal for these stages",
                       TimeSpan(search.step_time));
  }
  return fmt::format("step time {}, {:.2f}% above the lower bound of {} for these stages",
                     TimeSpan(search.step_time), 100 * search.Gap(), TimeSpan(search.lower_bound));
}

}  // namespace ppc::tools
