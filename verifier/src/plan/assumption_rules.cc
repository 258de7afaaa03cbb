#include <fmt/format.h>

#include <algorithm>

#include "plan/declaration_rules.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/model_locations.h"
#include "ppc/schemas/text.h"
#include "solver/rank_query.h"

namespace ppc {
namespace {

using Scope = bool Assumption::*;

// Assumption `index` has no value, and no other one rules the case out.
Expr Undefined(const Job& job, int index, Scope scope) {
  const Assumption& own = job.assumptions[index];
  std::vector<Expr> parts = {own.for_layers ? LacksValue(job, own.condition)
                                            : Not(Defined(own.condition))};
  for (const Assumption& other : job.assumptions) {
    if (other.*scope) parts.push_back(Or(Not(Defined(other.condition)), other.condition));
  }
  return AllOf(parts);
}

void CheckDefined(const ProofContext& context, int index) {
  const Job& job = context.job;
  const Assumption& assumption = job.assumptions[index];
  const Location where = LocateAssumption(context.source, index);
  const std::string claim = Quoted(assumption.text) + " always has a value";
  const auto report = [&](const Lookup& lookup) -> Diagnostic& {
    return context.out
        .Error(Code::kBadInput, fmt::format("{} {}", Quoted(assumption.text),
                                            WhyUndefined(assumption.condition, lookup)))
        .At(where)
        .Help("guard it with `&&` or another assumption, or narrow the symbols' ranges");
  };
  if (!assumption.for_layers) {
    RankQuery ranks(job, limits::kSteps);
    const SymbolicRank rank = ranks.AnyRank();
    const Expr fault = ranks.On(Undefined(job, index, &Assumption::for_collectives), rank);
    if (const auto example = context.Find(ranks.With(fault), claim, where)) {
      const int64_t number = *Evaluate(rank.rank, LookupIn(*example));
      report(ranks.LookupOn(number, *example, ranks.RankValuesOf(*example)))
          .Note(fmt::format("on rank {}", number));
    }
    return;
  }
  for (const Phase phase : job.phases()) {
    for (const Interval rows : job.feed(phase).Rows()) {
      Query query = context.MicrobatchQuery(rows);
      query.conditions = {Undefined(job, index, &Assumption::for_layers)};
      if (const auto values = context.Find(query, claim, where)) {
        return context.ShowExample({phase, *values}, assumption.condition.Names(),
                                   report(LookupIn(*values)));
      }
    }
  }
}

Diagnostic& ReportAll(const ProofContext& context, Scope scope, std::string message) {
  Diagnostic& error = context.out.Error(Code::kBadInput, std::move(message));
  for (int i = 0; i < std::ssize(context.job.assumptions) && error.locations.size() < 8; ++i) {
    if (!(context.job.assumptions[i].*scope)) continue;
    Location where = LocateAssumption(context.source, i);
    where.label = "assumption " + Quoted(context.job.assumptions[i].text);
    error.At(std::move(where));
  }
  return error.Help(
      "correct the assumptions or the symbols' ranges: anything can be proved from a "
      "contradiction");
}

// Nothing, if the solver gave up and has said so.
std::optional<bool> CanHold(const ProofContext& context, const Query& query, Values& example) {
  const int64_t errors = context.out.error_count();
  const auto found =
      context.Find(query, "the assumptions can hold", context.source.Find("assume", "assumptions"));
  if (found) example = *found;
  return context.out.error_count() > errors ? std::nullopt : std::optional(found.has_value());
}

void ReportHiddenRows(const ProofContext& context, Phase phase, const Values& values) {
  const std::string_view dataset = phase == Phase::kTrain ? "train_set" : "eval_set";
  const int64_t rows = values.at("b");
  Diagnostic& error =
      ReportAll(context, &Assumption::for_layers,
                fmt::format("the assumptions rule out b = {}, which {} produces", rows, dataset));
  error.Help(
      rows == context.job.feed(phase).micro
          ? "correct the assumptions, or the size of a microbatch"
          : fmt::format("remove the assumption, or set {}.last_batch to DROP or PAD", dataset));
  context.ShowExample({phase, values}, {"b"}, error);
}

// Values that suit one row count mostly suit the next, so few counts need the solver.
void CheckEveryRowCount(const ProofContext& context, Values example) {
  constexpr int kMostQueries = 2000;
  const Expr all = AllOf(context.MicrobatchQuery({}).conditions);
  if (!all.Names().contains("b")) return;
  int queries = 0;
  for (const Phase phase : context.job.phases()) {
    for (const Interval range : context.job.feed(phase).Rows()) {
      for (int64_t rows = range.min; rows <= range.max; ++rows) {
        example["b"] = rows;
        if (Evaluate(all, LookupIn(example)).value_or(0) != 0) continue;
        if (++queries > kMostQueries) {
          context.out
              .Error(Code::kUndecided,
                     "too many row counts to show that the assumptions allow each")
              .At(context.source.Find("assume", "assumptions"))
              .Help("give the dataset's sample count, or set its last_batch to DROP or PAD");
          return;
        }
        const std::optional<bool> allowed =
            CanHold(context, context.MicrobatchQuery({rows, rows}), example);
        if (allowed == false) ReportHiddenRows(context, phase, example);
        if (allowed != true) return;
      }
    }
  }
}

void CheckLayerAssumptions(const ProofContext& context) {
  Values example;
  const std::optional<bool> possible =
      CanHold(context, context.MicrobatchQuery({1, limits::kMicrobatchRows}), example);
  if (possible == false) {
    ReportAll(context, &Assumption::for_layers, "the assumptions can never hold together");
  }
  if (possible == true) CheckEveryRowCount(context, std::move(example));
}

// A rank on which the example cannot be continued by copying the values of one of `solved`.
std::optional<int64_t> FindUnservedRank(const Job& job, const RankQuery& ranks,
                                        const Values& example, const std::vector<int64_t>& solved) {
  const RankQuery::RankValues values = ranks.RankValuesOf(example);
  for (int64_t rank = 0; rank < job.sizes.world(); ++rank) {
    const bool served = std::ranges::any_of(solved, [&](int64_t donor) {
      const Lookup lookup = ranks.LookupOn(rank, example, values, donor);
      return std::ranges::all_of(job.assumptions, [&](const Assumption& each) {
        return each.for_layers || Evaluate(each.condition, lookup).value_or(0) != 0;
      });
    });
    if (!served) return rank;
  }
  return std::nullopt;
}

bool RequireOnRanks(const ProofContext& context, const RankQuery& ranks, Values& example) {
  // The BY_STEP symbols must also suit the assumptions about a microbatch.
  const Query of_microbatch =
      context.MicrobatchQuery({context.job.sizes.micro, context.job.sizes.micro});
  Query query = ranks.With(AllOf(of_microbatch.conditions));
  for (const Query::Variable& variable : of_microbatch.variables) {
    if (std::ranges::count(query.variables, variable.name, &Query::Variable::name) == 0) {
      query.variables.push_back(variable);
    }
  }
  const std::optional<bool> possible = CanHold(context, query, example);
  if (possible == false) {
    ReportAll(context, &Assumption::for_collectives,
              "the assumptions can never hold on every rank");
  }
  return possible == true;
}

// For ranks that each need values of their own, as under `n == rank`.
void CheckEachRankAlone(const ProofContext& context) {
  constexpr int64_t kMostRanks = 4096;
  if (context.job.sizes.world() > kMostRanks) {
    context.out
        .Error(Code::kUndecided, "too many ranks to show that the assumptions can hold on each")
        .At(context.source.Find("assume", "assumptions"))
        .Help("write a value that follows from the position as an expression, not as a symbol");
    return;
  }
  for (int64_t rank = 0; rank < context.job.sizes.world(); ++rank) {
    RankQuery alone(context.job, limits::kSteps);
    alone.Assume(alone.RankNumbered(rank));
    if (Values example; !RequireOnRanks(context, alone, example)) return;
  }
}

// Solves for the first and last rank, then adds each rank that the solution does not serve.
void CheckRankAssumptions(const ProofContext& context) {
  constexpr size_t kMostTogether = 40;
  const Job& job = context.job;
  RankQuery ranks(job, limits::kSteps);
  std::vector<int64_t> solved = {0};
  ranks.Assume(ranks.RankNumbered(0));
  for (std::optional<int64_t> next = job.sizes.world() - 1; next;) {
    if (solved.size() == kMostTogether) return CheckEachRankAlone(context);
    solved.push_back(*next);
    ranks.Assume(ranks.RankNumbered(*next));
    Values example;
    if (!RequireOnRanks(context, ranks, example)) return;
    next = FindUnservedRank(job, ranks, example, solved);
  }
}

}  // namespace

void CheckAssumptions(const ProofContext& context) {
  const std::vector<Assumption>& assumptions = context.job.assumptions;
  const int64_t errors = context.out.error_count();
  for (int i = 0; i < std::ssize(assumptions); ++i) CheckDefined(context, i);
  if (context.out.error_count() == errors) CheckLayerAssumptions(context);
  if (context.out.error_count() == errors &&
      !std::ranges::all_of(assumptions, &Assumption::for_layers)) {
    CheckRankAssumptions(context);
  }
}

}  // namespace ppc
