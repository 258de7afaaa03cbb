// Chooses the layout and the order for an AUTO schedule.
#pragma once

#include <optional>

#include "ppc/compiler/options.h"
#include "search/layouts.h"

namespace ppc {

struct SearchProblem {
  const Job& job;
  const SourceMap& source;
  const LayoutRequest& request;
  const CompileOptions& options;
};

struct SearchResult {
  Layout layout;
  ActionLists order;
  SearchReport report;
};

// Where it finds none, `out` says why.
std::optional<SearchResult> Search(const SearchProblem& problem, Diagnostics& out);

}  // namespace ppc
