// The rules about what a model declares. They need no plan.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "solver/proof_context.h"

namespace ppc {

// The assumptions have a value, can hold together, and allow every `b` that the data produces.
// Anything follows from a contradiction, so the other rules run only if this one passes.
void CheckAssumptions(const ProofContext& context);

// No size is negative, overflows or divides by zero. Each distinct shape is checked once.
class SizeRule {
 public:
  explicit SizeRule(const ProofContext& context) : context_(context) {}
  void CheckModel();
  void Check(const Tuple& tuple, const std::function<Location(int member)>& locate);

 private:
  void CheckTensor(const TensorType& type, const Location& where);

  const ProofContext& context_;
  std::set<std::string> seen_;
};

// The job meets no sizes for which a layer does not work.
void CheckLayerLimits(const ProofContext& context);

// One side of a hand-over, and how a diagnostic speaks of it.
struct TupleEnd {
  const Tuple& tuple;
  std::string subject;  // "stage 0"
  std::string verb;     // "sends"
  std::function<Location(int member)> locate;
};

// The two ends agree on arity, dtypes, shapes and gradients, for every value of the symbols.
class AgreementRule {
 public:
  explicit AgreementRule(const ProofContext& context) : context_(context) {}
  // `stage_starts` maps the first layer of each stage to that stage; it may be empty.
  void CheckNeighbours(const std::map<int, int>& stage_starts);
  void Check(const TupleEnd& producer, const TupleEnd& consumer);

 private:
  void CheckLayers(int producer, int consumer, const std::map<int, int>& stage_starts);
  void CheckShape(const TupleEnd& producer, const TupleEnd& consumer, int member);

  const ProofContext& context_;
  std::map<std::string, std::optional<MicrobatchExample>> answers_;  // by query
};

// All members of a group enter each of the trainer's collectives alike.
void CheckTrainerCollectives(const ProofContext& context);

}  // namespace ppc
