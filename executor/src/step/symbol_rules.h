// The conditions on symbols that the proofs relied on, and that a run must therefore meet.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ppc/schemas/job.h"

namespace ppc::runtime {

struct SymbolRules {
  std::vector<int> needed;  // into Job::symbols: those that must have a value
  std::vector<const Assumption*> assumptions;
  // With an open symbol: what was not proved to stay within 64 bits, by its name in a report.
  std::map<std::string, Expr> unbounded;

  static SymbolRules ForLayers(const Job& job);
  static SymbolRules ForCollectives(const Job& job, Phase phase);
};

// In these, `where` finishes a sentence, as in "in microbatch 2". All throw ppc::Error.
using Where = std::function<std::string()>;

// Into Job::symbols.
int SymbolIndex(const Job& job, const std::string& name);
int64_t CheckedValue(const SymbolSpec& symbol, std::optional<int64_t> value, const Where& where);
void CheckAssumptions(const SymbolRules& rules, const Lookup& values, const Where& where);
void CheckNoOverflow(const SymbolRules& rules, const Lookup& values, const Where& where);

// The one value that the ranks have for a field of their shared values, which are the rows of
// `gathered`. `what` names the field, and `real` says that it holds a double.
std::optional<int64_t> Unanimous(const at::Tensor& gathered, int64_t field,
                                 std::span<const int> ranks, const Where& what, bool real = false);

}  // namespace ppc::runtime
