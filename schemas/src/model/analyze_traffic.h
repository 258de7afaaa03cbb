// Prices a model's communication on its cluster's links.
#pragma once

#include "ppc/schemas/job.h"

namespace ppc {

// Reports a time that is negative, too long or no number.
bool CheckTime(double microseconds, std::string_view field, const Location& where,
               Diagnostics& out);

// Reads the links, and adds what each layer waits for to its times. It comes before recomputation.
void AnalyzeTraffic(const v1::Model& model, const SourceMap& source, Job& job, Diagnostics& out);

}  // namespace ppc
