// Reads what a model's layers declare of their memory, once the rest of its Job is known.
#pragma once

#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/job.h"

namespace ppc {

// Sets LayerSpec::memory on all layers, if any declares one, and reports the faults. Returns a
// bound on all the bytes that it has read, for one microbatch.
WideInt AnalyzeMemory(const v1::Model& model, const SourceMap& source, Job& job, Diagnostics& out);

}  // namespace ppc
