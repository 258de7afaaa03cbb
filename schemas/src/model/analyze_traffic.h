// Prices a model's communication on its cluster's links.
#pragma once

#include "ppc/schemas/job.h"

namespace ppc {

// Reads the links, and adds what each layer waits for to its times. It comes before recomputation.
void AnalyzeTraffic(const v1::Model& model, const SourceMap& source, Job& job, Diagnostics& out);

}  // namespace ppc
