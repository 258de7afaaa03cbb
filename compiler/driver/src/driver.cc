#include "ppc/driver/driver.h"

#include "ppc/compiler/lower_schedule.h"
#include "ppc/verifier/verify_schedule.h"

namespace ppc {

CompiledVerdict CompileAndVerify(const ModelFile& model, const CompileOptions& compile,
                                 VerifyOptions verify) {
  Compilation compiled = Compile(model, compile);
  verify.model_source = model.source;
  CompiledVerdict verdict{compiled.diagnostics.ok() ? Verify(std::move(compiled.file), verify)
                                                    : Verdict{{VerifyDeclarations(model, verify)}},
                          compiled.search};
  compiled.diagnostics.Append(verdict.diagnostics);
  verdict.diagnostics = std::move(compiled.diagnostics);
  return verdict;
}

Tuning Tune(const TuneRequest& request) {
  Tuning tuning{FindLayouts(request)};
  for (const FoundLayout& layout : tuning.layouts) {
    const CompiledVerdict verdict = CompileAndVerify({layout.model, SourceMap("the tuned model")});
    tuning.diagnostics.Append(verdict.diagnostics);
    if (!verdict.plan) break;
    tuning.simulations.push_back(Simulate(verdict.plan->plan()));
  }
  if (!tuning.diagnostics.ok()) tuning.layouts.clear();
  return tuning;
}

Findings VerifyTable(const ScheduleTable& table, const VerifyOptions& options) {
  if (table.HasCommunication()) return VerifySchedule(table, options);
  Findings of_order = VerifyComputeOrder(table, Runtime::kTorch, options);
  if (!of_order.diagnostics.ok()) return of_order;
  Findings findings = VerifySchedule(LowerSchedule(table), options);
  findings.assumed.emplace_back(
      "the file has no sends or receives, so they were placed as `ppc compile` places them");
  return findings;
}

}  // namespace ppc
