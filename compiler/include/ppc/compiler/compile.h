// Turns a model into a plan. Nothing here proves the plan: pass it to ppc::Verify.
#pragma once

#include "ppc/compiler/options.h"
#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/files.h"

namespace ppc {

struct Compilation {
  Diagnostics diagnostics;
  // Empty after an error. Faults of types, collectives and memory are not errors here: they go
  // into the plan, for the verifier to find.
  PlanFile file;
  std::optional<SearchReport> search;  // for an AUTO schedule
};

Compilation Compile(const ModelFile& model, const CompileOptions& options = {});

// The faults that would keep a model from being laid out in stages. It makes no schedule.
Diagnostics CheckLayout(const ModelFile& model);

// For callers that want a plan or an exception: throws ppc::Error on any error.
PlanFile CompileOrThrow(const ModelFile& model, const CompileOptions& options = {});

}  // namespace ppc
