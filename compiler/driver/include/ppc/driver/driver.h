// The jobs that need both the compiler and the verifier.
#pragma once

#include "ppc/compiler/compile.h"
#include "ppc/compiler/simulate.h"
#include "ppc/compiler/tune.h"
#include "ppc/verifier/verify.h"

namespace ppc {

struct CompiledVerdict : Verdict {
  std::optional<SearchReport> search;  // for an AUTO schedule
};

// With the faults of both. Where no plan can be made, the model's declarations are still checked.
CompiledVerdict CompileAndVerify(const ModelFile& model, const CompileOptions& compile = {},
                                 VerifyOptions verify = {});

struct Tuning : LayoutSearch {
  std::vector<Simulation> simulations;  // of each layout's verified plan
};

// Finds the best layouts, and compiles, verifies and simulates each.
Tuning Tune(const TuneRequest& request);

// Verifies a schedule. One that has no messages first gets them from the compiler.
Findings VerifyTable(const ScheduleTable& table, const VerifyOptions& options = {});

}  // namespace ppc
