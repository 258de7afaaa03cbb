// Finds values that make a condition true, or proves that there are none.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ppc/schemas/expression.h"
#include "ppc/schemas/interval.h"

namespace z3 {
class context;
}

namespace ppc {

struct Query {
  struct Variable {
    std::string name;
    Interval range;
  };
  // An example has the smallest values that work, earlier variables first, so it does not depend
  // on the solver's version.
  std::vector<Variable> variables;
  // Each must be defined and true. They use plain names only, not name[e].
  std::vector<Expr> conditions;
  bool complete = true;  // false if it grew too large to build, and so cannot be answered
};

using Values = std::map<std::string, int64_t>;

struct Answer {
  enum class Kind { kImpossible, kExample, kUnknown };
  Kind kind = Kind::kUnknown;
  Values example;  // has been replayed without the solver
};

class Prover {
 public:
  explicit Prover(uint32_t work_limit);
  ~Prover();

  // Intervals settle most queries at once; Z3 takes the rest. Where Z3 gives up, as it may on
  // products of symbols, a search of the ranges gets the same budget.
  Answer Solve(const Query& query);
  Answer SolveWithZ3(const Query& query);

  uint32_t work_limit() const { return work_limit_; }

 private:
  uint32_t work_limit_;
  int unknown_answers_ = 0;
  std::unique_ptr<z3::context> context_;  // made on first use, as it takes milliseconds
};

}  // namespace ppc
