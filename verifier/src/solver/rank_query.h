// Builds solver queries about ranks whose positions are unknown, so that one query covers a world
// of any size.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ppc/schemas/job.h"
#include "ppc/verifier/prover.h"

namespace ppc {

struct SymbolicRank {
  Expr pp_rank;
  Expr dp_rank;
  Expr cp_rank;
  Expr tp_rank;
  Expr rank;
};

class RankQuery {
 public:
  // The query has the variable `step`, from 1 to `last_step`.
  RankQuery(const Job& job, int64_t last_step);

  Expr NewVariable(const std::string& stem, Interval range);
  // Any rank of the world.
  SymbolicRank AnyRank();
  // Any rank of `member`'s group, itself included.
  SymbolicRank AnyPeer(const SymbolicRank& member, Group group);
  SymbolicRank RankNumbered(const Expr& rank) const;
  // Whether the global rank `rank` is in `member`'s group.
  Expr HasMember(const SymbolicRank& member, Group group, const Expr& rank) const;

  // The value of a collective's expression as `rank` computes it.
  Expr On(const Expr& expr, const SymbolicRank& rank);
  // Takes the assumptions to hold on `rank`.
  void Assume(const SymbolicRank& rank);
  // Likewise on every rank that the query has mentioned so far.
  void AssumeOnAllMentioned();

  // The query for `fault`.
  Query With(const Expr& fault) const;

  // The BY_RANK values of an example, by symbol and rank.
  using RankValues = std::map<std::pair<std::string, int64_t>, int64_t>;
  RankValues RankValuesOf(const Values& example) const;
  // Evaluates names as `rank` does in an example. BY_RANK values that the example leaves open are
  // those of `donor`. The result refers to its arguments.
  Lookup LookupOn(int64_t rank, const Values& example, const RankValues& rank_values,
                  int64_t donor = -1) const;

 private:
  // One variable for each distinct `n[e]`, equal wherever the ranks are (Ackermann's reduction).
  struct Reading {
    std::string symbol;
    Expr rank;
    Expr value;
  };

  SymbolicRank At(Expr pp_rank, Expr dp_rank, Expr cp_rank, Expr tp_rank) const;
  Expr Read(const SymbolSpec& symbol, const Expr& rank);
  Expr ReadIndexed(const SymbolSpec& symbol, const Expr& index);

  const Job& job_;
  Query query_;
  std::vector<Reading> readings_;
  std::vector<SymbolicRank> mentioned_;
  std::vector<std::pair<Expr, Expr>> indices_;  // each `e`, and a variable that equals it
};

}  // namespace ppc
