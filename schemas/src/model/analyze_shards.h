#pragma once

#include "ppc/schemas/job.h"

namespace ppc {

// Reads the layers' and ties' State. Under Cluster.zero, their parameter bytes become a rank's
// share.
void AnalyzeShards(const v1::Model& model, const SourceMap& source, Job& job, Diagnostics& out);

}  // namespace ppc
