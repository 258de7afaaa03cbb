// Brings a plan of format version 1 up to date. Nothing else knows of that version. Its models need
// no change, since later versions have only added fields to them.
#pragma once

#include "ppc/schemas/files.h"

namespace ppc {

// A faulty plan stays faulty, for the verifier to report.
void MigrateFromVersion1(PlanFile& file);

}  // namespace ppc
