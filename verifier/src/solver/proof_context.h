// What the rules about a model's declarations share: the job, the prover, and how to ask it.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "ppc/schemas/job.h"
#include "ppc/verifier/prover.h"

namespace ppc {

// A microbatch that shows a fault.
struct MicrobatchExample {
  Phase phase = Phase::kTrain;
  Values values;  // b and the symbols
};

struct ProofContext {
  const Job& job;
  const SourceMap& source;  // of the model
  Prover& prover;
  Diagnostics& out;
  bool costed_only = false;  // Microbatches then keep to each symbol's costed range.

  ProofContext WithCostedRanges() const { return {job, source, prover, out, true}; }

  // An example, or nothing. If the solver gives up, it reports that `claim` is undecided.
  std::optional<Values> Find(const Query& query, const std::string& claim,
                             const Location& where) const;

  // The variables and assumptions of one microbatch with this many rows.
  Query MicrobatchQuery(Interval rows) const;
  // The earliest microbatch of a phase, or of any phase, for which `fault` holds.
  std::optional<MicrobatchExample> FindMicrobatch(const Expr& fault, Phase phase,
                                                  const std::string& claim,
                                                  const Location& where) const;
  std::optional<MicrobatchExample> FindMicrobatch(const Expr& fault, const std::string& claim,
                                                  const Location& where) const;

  // Adds the values of `names`, and where in the data they are first met, as witness and note.
  void ShowExample(const MicrobatchExample& example, const std::set<std::string>& names,
                   Diagnostic& diagnostic) const;
};

// "b = 4, s = 7".
std::string ListValues(const Witness& witness);

// Where it is a fault that an expression of a layer has no value. An overflow past the typical
// value of an open symbol is none: the executor refuses such a microbatch.
Expr LacksValue(const Job& job, const Expr& expr);

// For an expression that has no value: "divides by zero", for instance.
std::string WhyUndefined(const Expr& expr, const Lookup& lookup);

}  // namespace ppc
