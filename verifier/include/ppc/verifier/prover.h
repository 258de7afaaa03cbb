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
class solver;
}  // namespace z3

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

// Work is counted in Z3's resource units, and never by the clock. A query may take `work_limit`.
// What it takes beyond a small share of that comes out of one reserve for the prover's whole life,
// so any number of easy queries are answered, but only a few hard ones are tried in earnest. The
// first query that it gives up on takes the rest of the reserve.
class Prover {
 public:
  explicit Prover(uint32_t work_limit);
  ~Prover();

  // Intervals settle most queries at once; Z3 takes the rest. Where Z3 gives up, as it may on
  // products of symbols, a search of the ranges gets a budget too.
  Answer Solve(const Query& query);
  Answer SolveWithZ3(const Query& query);

  uint32_t work_limit() const { return work_limit_; }
  int64_t work_done() const { return work_done_; }
  // Whether earlier queries have left too little for the next to get all of `work_limit`.
  bool running_short() const { return Allowance() < work_limit_; }

 private:
  int64_t Allowance() const;
  void Charge(int64_t work);
  // Charges the work that Z3 has done since the last call.
  void ChargeZ3(const z3::solver& solver);
  Answer SearchRanges(const Query& query);

  uint32_t work_limit_;
  int64_t reserve_;
  int64_t work_done_ = 0;
  int64_t work_of_z3_ = 0;
  int unknown_answers_ = 0;
  std::unique_ptr<z3::context> context_;  // made on first use, as it takes milliseconds
};

}  // namespace ppc
