#include "solver/proof_context.h"

#include <fmt/format.h>

#include <algorithm>

#include "ppc/schemas/text.h"
#include "ppc/verifier/explanations.h"

namespace ppc {
namespace {

// "each of 4 replicas has 12,500 samples = 1,562 x 8 + 4".
std::string ExplainRemainder(const Feed& feed, int64_t dp_rank) {
  const int64_t share = feed.Share(dp_rank);
  const bool even = feed.Share(0) == feed.Share(feed.replicas - 1);
  const std::string who = feed.replicas == 1 ? "the dataset"
                          : even ? fmt::format("each of {} replicas", Grouped(feed.replicas))
                                 : fmt::format("replica {}", dp_rank);
  return fmt::format("{} has {} = {} x {} + {}", who, Count(share, "sample"),
                     Grouped(share / feed.micro), feed.micro, share % feed.micro);
}

// Like evaluation, it looks only at the operands that are needed.
Expr DividesByZero(const Expr& expr) {
  using Kind = Expr::Kind;
  std::vector<Expr> faults;
  const std::span<const Expr> operands = expr.operands();
  for (size_t i = 0; i < operands.size(); ++i) {
    const Expr fault = DividesByZero(operands[i]);
    if (fault.SameAs(0)) continue;
    const bool if_false = (expr.kind() == Kind::kOr && i == 1) || i == 2;
    const bool if_true = i == 1 && (expr.kind() == Kind::kAnd || expr.kind() == Kind::kSelect);
    faults.push_back(if_false  ? And(Not(operands[0]), fault)
                     : if_true ? And(operands[0], fault)
                               : fault);
  }
  if (expr.kind() == Kind::kDivide || expr.kind() == Kind::kModulo ||
      expr.kind() == Kind::kCeilDivide) {
    faults.push_back(Equal(operands[1], 0));
  }
  return AnyOf(faults);
}

}  // namespace

Expr LacksValue(const Job& job, const Expr& expr) {
  Expr undefined = Not(Defined(expr));
  if (!job.HasOpenSymbols()) return undefined;
  Box costed = job.CostedRanges({1, std::max(job.sizes.micro, job.sizes.eval_micro)});
  std::vector<Expr> when_costed;
  for (const std::string& name : expr.Names()) {
    costed.try_emplace(name, Interval{0, job.sizes.world()});  // a rank's position
    const SymbolSpec* symbol = job.FindSymbol(name);
    if (symbol != nullptr && symbol->typical) {
      when_costed.push_back(LessEqual(Expr::Name(name), *symbol->typical));
    }
  }
  // Intervals spare the solver most products of open symbols.
  if (Bound(expr, costed).always_defined) return DividesByZero(expr);
  return Or(And(AllOf(when_costed), undefined), DividesByZero(expr));
}

std::optional<Values> ProofContext::Find(const Query& query, const std::string& claim,
                                         const Location& where) const {
  const bool running_short = prover.running_short();
  Answer answer = prover.Solve(query);
  if (answer.kind == Answer::Kind::kExample) return std::move(answer.example);
  if (answer.kind == Answer::Kind::kUnknown) {
    out.Error(Code::kUndecided, "the solver could not decide whether " + claim)
        .At(where)
        .Note(running_short ? "earlier queries had used up the budget of the whole run" : "")
        .Help(fmt::format("raise --solver-limit from {}, narrow the symbols' ranges, or write the "
                          "expressions alike and with fewer products of symbols",
                          prover.work_limit()));
  }
  return std::nullopt;
}

Query ProofContext::MicrobatchQuery(Interval rows) const {
  Query query{{{"b", rows}}};
  for (const SymbolSpec& symbol : job.symbols) {
    if (symbol.varies == Varies::kByRank) continue;
    query.variables.push_back({symbol.name, costed_only ? symbol.CostedRange() : symbol.range});
  }
  for (const Assumption& assumption : job.assumptions) {
    if (assumption.for_layers) query.conditions.push_back(assumption.condition);
  }
  return query;
}

std::optional<MicrobatchExample> ProofContext::FindMicrobatch(const Expr& fault, Phase phase,
                                                              const std::string& claim,
                                                              const Location& where) const {
  if (fault.is_number() && fault.number() == 0) return std::nullopt;
  const int64_t errors = out.error_count();
  for (const Interval rows : job.feed(phase).Rows()) {
    Query query = MicrobatchQuery(rows);
    query.conditions.push_back(fault);
    if (auto values = Find(query, claim, where)) {
      return MicrobatchExample{phase, std::move(*values)};
    }
    if (out.error_count() > errors) break;  // Say "undecided" once.
  }
  return std::nullopt;
}

std::optional<MicrobatchExample> ProofContext::FindMicrobatch(const Expr& fault,
                                                              const std::string& claim,
                                                              const Location& where) const {
  const int64_t errors = out.error_count();
  for (const Phase phase : job.phases()) {
    if (auto example = FindMicrobatch(fault, phase, claim, where)) return example;
    if (out.error_count() > errors) break;
  }
  return std::nullopt;
}

void ProofContext::ShowExample(const MicrobatchExample& example, const std::set<std::string>& names,
                               Diagnostic& diagnostic) const {
  const int64_t rows = example.values.at("b");
  if (names.contains("b")) diagnostic.witness.emplace_back("b", rows);
  for (const SymbolSpec& symbol : job.symbols) {
    if (names.contains(symbol.name)) {
      diagnostic.witness.emplace_back(symbol.name, example.values.at(symbol.name));
    }
  }
  if (diagnostic.witness.empty()) return;
  const bool in_eval = example.phase == Phase::kEval;
  std::string note =
      fmt::format("{}when {}", in_eval ? "in evaluation, " : "", ListValues(diagnostic.witness));
  const Feed& feed = job.feed(example.phase);
  if (const auto first = feed.FirstWith(rows); first && names.contains("b")) {
    // Other symbols come from the data, so their values may not be met at the first chance.
    note += fmt::format(", first {}at step {}, microbatch {}", names.size() > 1 ? "possible " : "",
                        first->step, first->microbatch);
    if (rows != feed.micro) note += ": " + ExplainRemainder(feed, first->dp_rank);
    diagnostic.witness.insert(diagnostic.witness.end(),
                              {{"step", first->step}, {"microbatch", first->microbatch}});
  } else if (rows != feed.micro && names.contains("b")) {
    note +=
        fmt::format(": {} gives no sample count, so a last microbatch can have any size up to {}",
                    in_eval ? "eval_set" : "train_set", feed.micro);
  }
  diagnostic.Note(std::move(note));
}

std::string ListValues(const Witness& witness) {
  std::string text;
  for (const auto& [name, value] : witness) {
    text += fmt::format("{}{} = {}", text.empty() ? "" : ", ", name, value);
  }
  return text;
}

std::string WhyUndefined(const Expr& expr, const Lookup& lookup) {
  using Kind = Expr::Kind;
  if (expr.operands().empty()) return "has no value";
  const std::optional<int64_t> first = Evaluate(expr.operands()[0], lookup);
  if (!first) return WhyUndefined(expr.operands()[0], lookup);
  if (expr.kind() == Kind::kOnRank) {
    return fmt::format("reads `{}` on rank {}, which is outside the world", expr.name(), *first);
  }
  if (expr.operands().size() > 1) {
    const Expr& next = expr.operands()[expr.kind() == Kind::kSelect && *first == 0 ? 2 : 1];
    const std::optional<int64_t> second = Evaluate(next, lookup);
    if (!second) return WhyUndefined(next, lookup);
    if (*second == 0) return "divides by zero";
  }
  return "overflows 64 bits";
}

constexpr Explanation about::kUndecided = {
    "ppc could neither prove the input nor find a fault",
    "The solver can reach its limit without an answer. This happens with products of several "
    "symbols "
    "over wide ranges. Raise --solver-limit, narrow the ranges, or write both ends alike. A "
    "trace is undecided if the recorder left a gap in it, and a dry run if the job needs something "
    "that "
    "can be neither skipped nor run without a GPU or a network. The exit status is 3.",
    R"(# x, y and z each range from 1 to 100000.
outputs { dtype: U8 shape: "x*x*x + y*y*y == z*z*z ? 1 : 2" }
inputs { dtype: U8 shape: "2" })",
    R"(outputs { dtype: U8 shape: "2" }
inputs { dtype: U8 shape: "2" })"};

}  // namespace ppc
