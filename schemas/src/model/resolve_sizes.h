// Works out the sizes that a model leaves unset, and checks that the rest multiply out.
#pragma once

#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/sizes.h"
#include "ppc/schemas/source_map.h"
#include "ppc/v1/model.pb.h"

namespace ppc {

// Each returns whether its sizes are known. After a fault, they are left at usable values.
bool ResolveCluster(const v1::Cluster& cluster, const SourceMap& source, Sizes& sizes,
                    Diagnostics& out);
// Here, whether the rows of a microbatch are known.
bool ResolveBatch(const v1::Batch& batch, bool replicas_known, const SourceMap& source,
                  Sizes& sizes, Diagnostics& out);

}  // namespace ppc
