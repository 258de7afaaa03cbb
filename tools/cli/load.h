// Reads the input of a command that looks at a plan, and takes a model in its place.
#pragma once

#include <memory>
#include <string>

#include "ppc/compiler/compile.h"
#include "ppc/verifier/verify.h"

namespace ppc::tools {

struct LoadedPlan {
  std::shared_ptr<const v1::Plan> plan;
  Findings findings;
  std::optional<SearchReport> search;

  // Whether its lists can be played: it has no fault but those of types and memory.
  bool Runnable() const;
  // The faults again, for a command that does its job in spite of them.
  Diagnostics AsWarnings() const;
};

// Compiles a model, verifies the plan, and throws only if there is no plan to show.
LoadedPlan LoadPlan(std::string content, const std::string& path, const CompileOptions& options);

// Shows a long search's progress on standard error.
CompileOptions WithProgress(CompileOptions options);

std::string DescribeSearch(const SearchReport& search);

}  // namespace ppc::tools
