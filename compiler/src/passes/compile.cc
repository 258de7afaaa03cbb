#include "ppc/compiler/compile.h"

#include "passes/draft.h"

namespace ppc {
namespace {

bool Analyze(Draft& draft) {
  draft.job = AnalyzeModel(draft.input.model, draft.input.source, draft.result.diagnostics);
  return draft.job.has_value();
}

struct NamedPass {
  std::string_view name;
  bool (*run)(Draft&);
};

constexpr NamedPass kPasses[] = {
    {"analyze", Analyze},
    {"check-partition", CheckPartition},  // also after a fault in the sizes, to report both
    {"choose-order", ChooseOrder},
    {"emit-plan", EmitPlan},
};

}  // namespace

Compilation Compile(const ModelFile& model, const CompileOptions& options) {
  Compilation result;
  Draft draft{model, options, result};
  for (const NamedPass& pass : kPasses) {
    try {
      if (!pass.run(draft)) break;
    } catch (const std::logic_error& bug) {
      result.diagnostics
          .Error(Code::kInternalError,
                 "the pass " + std::string(pass.name) + " failed: " + bug.what())
          .Help("this is a bug in ppc; please report it with the model");
      result.file = {};
      break;
    }
  }
  return result;
}

Diagnostics CheckLayout(const ModelFile& model) {
  const CompileOptions options;
  Compilation result;
  Draft draft{model, options, result};
  if (Analyze(draft)) CheckPartition(draft);
  return result.diagnostics;
}

PlanFile CompileOrThrow(const ModelFile& model, const CompileOptions& options) {
  Compilation result = Compile(model, options);
  if (!result.diagnostics.ok()) throw Error(std::move(result.diagnostics));
  return std::move(result.file);
}

}  // namespace ppc
