#pragma once

#include "ppc/schemas/job.h"

namespace ppc {

// A model's axes and batch sizes alone, so it may have no layers yet. Nothing after a fault.
std::optional<Sizes> ResolveSizes(const v1::Model& model, const SourceMap& source,
                                  Diagnostics& out);

}  // namespace ppc
