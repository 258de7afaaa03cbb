// Reads the input of a command that looks at a plan, and takes a model in its place.
#pragma once

#include <string>

#include "ppc/driver/driver.h"

namespace ppc::tools {

// Compiles a model, verifies the plan, and throws only if there is no plan to show.
CompiledVerdict LoadPlan(std::string content, const std::string& path,
                         const CompileOptions& options);

// Whether a plan's lists can be played: it has no fault but those of types and memory.
bool IsRunnable(const Findings& findings);
// The faults again, for a command that does its job in spite of them.
Diagnostics AsWarnings(const Findings& findings);

// Shows a long search's progress on standard error.
CompileOptions WithProgress(CompileOptions options);

std::string DescribeSearch(const SearchReport& search);

}  // namespace ppc::tools
