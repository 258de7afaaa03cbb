#include "ppc/verifier/prover.h"

#include <z3++.h>

#include <algorithm>
#include <utility>

#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/diagnostic.h"

namespace ppc {
namespace {

using Kind = Expr::Kind;

// Both are relative to the limit for one query.
constexpr int64_t kReserveInQueries = 6;
constexpr int64_t kFreeFraction = 100;
// The range search visits this many nodes of an expression for one unit of work.
constexpr int64_t kNodesPerUnit = 4;

Box BoxOf(const Query& query) {
  Box box;
  for (const Query::Variable& variable : query.variables) box[variable.name] = variable.range;
  return box;
}

int64_t Middle(Interval range) { return Saturate(FloorDivide(WideInt{range.min} + range.max, 2)); }

bool Replays(const Query& query, const Values& values) {
  return Evaluate(AllOf(query.conditions), LookupIn(values)).value_or(0) != 0 &&
         std::ranges::all_of(query.variables, [&](const Query::Variable& variable) {
           const int64_t value = values.at(variable.name);
           return variable.range.min <= value && value <= variable.range.max;
         });
}

// Z3's integers are unbounded and its division is total, so each term also says when the 64-bit
// expression has a value.
class Encoder {
 public:
  Encoder(z3::context& context, Box box) : context_(context), box_(std::move(box)) {}

  z3::expr Holds(const Expr& condition) {
    const Term term = Encode(condition);
    return term.defined && term.value != 0;
  }

 private:
  struct Term {
    z3::expr value;
    z3::expr defined;
  };

  z3::expr Number(int64_t value) { return context_.int_val(value); }
  z3::expr Flag(const z3::expr& truth) { return z3::ite(truth, Number(1), Number(0)); }

  // Z3 keeps the remainder positive, which rounds down only for a positive divisor.
  static z3::expr Floor(const z3::expr& x, const z3::expr& y, bool positive) {
    return positive ? x / y : z3::ite(y > 0, x / y, (-x) / (-y));
  }

  Term Encode(const Expr& expr) {
    if (expr.is_number()) return {Number(expr.number()), context_.bool_val(true)};
    if (expr.kind() == Kind::kName) {
      return {context_.int_const(expr.name().c_str()), context_.bool_val(true)};
    }
    const Term x = Encode(expr.operands()[0]);
    if (expr.kind() == Kind::kDefined) return {Flag(x.defined), context_.bool_val(true)};
    if (expr.kind() == Kind::kNot) return {Flag(x.value == 0), x.defined};
    if (expr.kind() == Kind::kNegate) return Checked(expr, {-x.value, x.defined});
    const Term y = Encode(expr.operands()[1]);
    switch (expr.kind()) {
      case Kind::kAnd:
        return {Flag(x.value != 0 && y.value != 0), x.defined && (x.value == 0 || y.defined)};
      case Kind::kOr:
        return {Flag(x.value != 0 || y.value != 0), x.defined && (x.value != 0 || y.defined)};
      case Kind::kSelect: {
        const Term z = Encode(expr.operands()[2]);
        return {z3::ite(x.value != 0, y.value, z.value),
                x.defined && z3::ite(x.value != 0, y.defined, z.defined)};
      }
      case Kind::kDivide:
      case Kind::kModulo:
      case Kind::kCeilDivide:
        return Checked(expr,
                       {Division(expr, x.value, y.value), x.defined && y.defined && y.value != 0});
      default:
        return Checked(expr, {Binary(expr.kind(), x.value, y.value), x.defined && y.defined});
    }
  }

  z3::expr Division(const Expr& expr, const z3::expr& x, const z3::expr& y) {
    const bool positive = Bound(expr.operands()[1], box_).values.min >= 0;
    if (expr.kind() == Kind::kDivide) return Floor(x, y, positive);
    if (expr.kind() == Kind::kCeilDivide) return -Floor(-x, y, positive);
    return positive ? z3::mod(x, y) : z3::ite(y > 0, z3::mod(x, y), -z3::mod(-x, -y));
  }

  z3::expr Binary(Kind kind, const z3::expr& x, const z3::expr& y) {
    switch (kind) {
      case Kind::kAdd:
        return x + y;
      case Kind::kSubtract:
        return x - y;
      case Kind::kMultiply:
        return x * y;
      case Kind::kMin:
        return z3::ite(x < y, x, y);
      case Kind::kMax:
        return z3::ite(x < y, y, x);
      case Kind::kEqual:
        return Flag(x == y);
      case Kind::kNotEqual:
        return Flag(x != y);
      case Kind::kLess:
        return Flag(x < y);
      case Kind::kLessEqual:
        return Flag(x <= y);
      case Kind::kGreater:
        return Flag(x > y);
      case Kind::kGreaterEqual:
        return Flag(x >= y);
      default:
        throw Error(Code::kInternalError, "an expression reached the solver unlowered");
    }
  }

  // Adds the overflow condition, unless intervals show that it cannot matter.
  Term Checked(const Expr& expr, Term term) {
    const Interval values = Bound(expr, box_).values;
    if (values.min == kMinInt) term.defined = term.defined && term.value >= Number(kMinInt);
    if (values.max == kMaxInt) term.defined = term.defined && term.value <= Number(kMaxInt);
    return term;
  }

  z3::context& context_;
  Box box_;
};

Values ReadExample(const z3::solver& solver, const Query& query) {
  const z3::model model = solver.get_model();
  Values values;
  for (const Query::Variable& variable : query.variables) {
    values[variable.name] =
        model.eval(solver.ctx().int_const(variable.name.c_str()), true).get_numeral_int64();
  }
  return values;
}

// All the work that the solver's context has done.
int64_t WorkOf(const z3::solver& solver) {
  const z3::stats statistics = solver.statistics();
  for (unsigned i = 0; i < statistics.size(); ++i) {
    if (statistics.key(i) != "rlimit count") continue;
    return statistics.is_uint(i) ? statistics.uint_value(i)
                                 : static_cast<int64_t>(statistics.double_value(i));
  }
  return 0;
}

z3::check_result CheckWithin(z3::solver& solver, int64_t work) {
  if (work <= 0) return z3::unknown;  // To Z3, 0 means no limit.
  solver.set("rlimit", static_cast<unsigned>(work));
  return solver.check();
}

// Bisects each variable in turn. A probe that the solver cannot settle just counts as a miss.
void Minimize(z3::solver& solver, const Query& query, int64_t work, Values& example) {
  const int64_t end = WorkOf(solver) + work;
  for (const Query::Variable& variable : query.variables) {
    const z3::expr term = solver.ctx().int_const(variable.name.c_str());
    int64_t lowest = variable.range.min;
    for (int64_t probe = lowest; lowest < example[variable.name];
         probe = Middle({lowest, example[variable.name]})) {
      solver.push();
      solver.add(term <= solver.ctx().int_val(probe));
      const z3::check_result result = CheckWithin(solver, end - WorkOf(solver));
      if (result == z3::sat) example = ReadExample(solver, query);
      solver.pop();
      if (result == z3::unknown) break;
      if (result == z3::unsat) lowest = probe + 1;
    }
    solver.add(term == solver.ctx().int_val(example[variable.name]));
  }
}

// Halves the ranges, lower half first, and drops every part that intervals rule out.
class RangeSearch {
 public:
  RangeSearch(const Query& query, int64_t budget)
      : query_(query), condition_(AllOf(query.conditions)), box_(BoxOf(query)), budget_(budget) {
    condition_.ForEach([&](const Expr&) { ++cost_per_box_; });
  }

  Answer Run() {
    budget_ -= cost_per_box_;
    if (budget_ < 0) return {Answer::Kind::kUnknown};
    if (Bound(condition_, box_).NeverTrue()) return {Answer::Kind::kImpossible};
    const auto open = std::ranges::find_if(query_.variables, [&](const Query::Variable& variable) {
      return box_[variable.name].min < box_[variable.name].max;
    });
    if (open == query_.variables.end()) return AtPoint();
    const Interval whole = box_[open->name];
    box_[open->name] = {whole.min, Middle(whole)};
    Answer answer = Run();
    box_[open->name] = {Middle(whole) + 1, whole.max};
    if (answer.kind == Answer::Kind::kImpossible) answer = Run();
    box_[open->name] = whole;
    return answer;
  }

  int64_t budget_left() const { return budget_; }

 private:
  Answer AtPoint() const {
    Values values;
    for (const auto& [name, range] : box_) values[name] = range.min;
    if (!Replays(query_, values)) return {Answer::Kind::kImpossible};
    return {Answer::Kind::kExample, std::move(values)};
  }

  const Query& query_;
  Expr condition_;
  Box box_;
  int64_t budget_;
  int64_t cost_per_box_ = 0;
};

}  // namespace

Prover::Prover(uint32_t work_limit)
    : work_limit_(std::max(1U, work_limit)), reserve_(kReserveInQueries * work_limit_) {}
Prover::~Prover() = default;

int64_t Prover::Allowance() const {
  return std::min<int64_t>(work_limit_, work_limit_ / kFreeFraction + reserve_);
}

void Prover::Charge(int64_t work) {
  work_done_ += work;
  reserve_ -= std::clamp<int64_t>(work - work_limit_ / kFreeFraction, 0, reserve_);
}

void Prover::ChargeZ3(const z3::solver& solver) {
  const int64_t before = std::exchange(work_of_z3_, WorkOf(solver));
  // Some versions of Z3 report the count in 32 bits.
  Charge(static_cast<uint32_t>(work_of_z3_ - before));
}

Answer Prover::Solve(const Query& query) {
  if (!query.complete) return {Answer::Kind::kUnknown};
  // Variables that no condition mentions would only multiply the work.
  const std::set<std::string> used = AllOf(query.conditions).Names();
  Query narrow = query;
  Values lowest;
  for (Query::Variable& variable : narrow.variables) {
    if (!used.contains(variable.name)) variable.range.max = variable.range.min;
    lowest[variable.name] = variable.range.min;
  }
  if (Bound(AllOf(narrow.conditions), BoxOf(narrow)).NeverTrue()) {
    return {Answer::Kind::kImpossible};
  }
  if (Replays(narrow, lowest)) return {Answer::Kind::kExample, std::move(lowest)};
  // The verdict is settled by now, and no more of them would be shown.
  if (unknown_answers_ >= Diagnostics::kMaxPerCode) return {Answer::Kind::kUnknown};
  Answer answer = SolveWithZ3(narrow);
  if (answer.kind == Answer::Kind::kUnknown) answer = SearchRanges(narrow);
  if (answer.kind == Answer::Kind::kUnknown) {
    ++unknown_answers_;
    reserve_ = 0;  // No proof is left to be had, only faults that are easy to find.
  }
  return answer;
}

Answer Prover::SearchRanges(const Query& query) {
  const int64_t nodes = kNodesPerUnit * Allowance();
  RangeSearch search(query, nodes);
  Answer answer = search.Run();
  Charge((nodes - search.budget_left()) / kNodesPerUnit);
  return answer;
}

Answer Prover::SolveWithZ3(const Query& query) {
  if (!context_) context_ = std::make_unique<z3::context>();
  z3::solver solver(*context_, z3::solver::simple());
  Answer answer;
  try {
    solver.set("ctrl_c", false);  // Z3 would replace the host program's handler.
    for (const auto& [name, range] : query.variables) {
      const z3::expr term = context_->int_const(name.c_str());
      solver.add(term >= context_->int_val(range.min) && term <= context_->int_val(range.max));
    }
    Encoder encoder(*context_, BoxOf(query));
    for (const Expr& condition : query.conditions) solver.add(encoder.Holds(condition));
    const z3::check_result result = CheckWithin(solver, Allowance());
    if (result == z3::unsat) answer.kind = Answer::Kind::kImpossible;
    if (result == z3::sat) {
      Values example = ReadExample(solver, query);
      ChargeZ3(solver);
      Minimize(solver, query, Allowance(), example);
      if (Replays(query, example)) answer = {Answer::Kind::kExample, std::move(example)};
    }
  } catch (const z3::exception&) {
    answer = {};  // Z3 throws when the limit strikes outside a check.
  }
  ChargeZ3(solver);
  return answer;
}

}  // namespace ppc
