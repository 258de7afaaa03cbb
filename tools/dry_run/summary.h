// What a dry run reports beside its verdict: the devices' memory, and where stand-ins were read.
#pragma once

#include "common/report.h"
#include "dry_run/facts.h"
#include "ppc/verifier/options.h"

namespace ppc::tools {

// Adds `out-of-memory`, or what was proved and assumed of memory. A `limit` of 0 is none.
void CheckDeviceMemory(const Facts& facts, int64_t limit, Findings& findings);

// Each adds to the report's text and fields.
void ReportPeak(const Facts& facts, int64_t limit, Report& report);
void ReportReads(const Facts& facts, Report& report);

// "train.py:12"
std::string DescribePlace(const Place& place);

}  // namespace ppc::tools
