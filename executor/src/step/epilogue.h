// The end of a step: the trainer's own collectives, and the symbols that they use.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "step/prologue.h"
#include "step/symbol_rules.h"
#include "step/worker.h"

namespace ppc::runtime {

class Epilogue {
 public:
  Epilogue(Worker& worker, Phase phase, const AgreedStep& step, const StepOptions& options);

  void ShareSymbols(const Planned& call);
  // One of the trainer's collectives. The result is undefined where this rank has none.
  at::Tensor Run(const Planned& planned);

 private:
  SharedValues OwnSymbols() const;
  // The names' values as `rank` sees them.
  Lookup ValuesOn(int rank) const;
  int64_t ValueOf(const Expr& expr, const CollectiveSpec& spec) const;
  at::Tensor Contribution(const CollectiveCall& call) const;

  Worker& worker_;
  const Job& job_;
  Phase phase_;
  const AgreedStep& step_;
  const StepOptions& options_;
  SymbolRules rules_;
  Symbols by_step_;
  std::span<const int> ranks_;  // those that shared their symbols
  std::optional<SharedValues> shared_;
};

// The number of steps that a replica's evaluation pass must have, if the proof relied on it.
std::optional<int64_t> ProvedEvalSteps(const Job& job, int64_t dp_rank);

}  // namespace ppc::runtime
