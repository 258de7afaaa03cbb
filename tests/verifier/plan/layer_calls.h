// Judges the collectives inside layers by running every rank of a plan in the explorer.
#pragma once

#include "ppc/schemas/plan.h"

namespace ppc::test {

// For the messages and the layers' calls of a small plan with whole backward passes and one row.
// `k` is the value of its only symbol.
bool LayersCanHang(const Plan& plan, int64_t k);

}  // namespace ppc::test
