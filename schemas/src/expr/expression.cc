#include "ppc/schemas/expression.h"

#include <fmt/format.h>

#include <algorithm>

#include "expr/operators.h"
#include "ppc/schemas/arithmetic.h"

namespace ppc {

struct Expr::Node {
  Kind kind;
  int64_t number = 0;
  std::string name;
  std::vector<Expr> operands;
};

namespace {

using Kind = Expr::Kind;

std::optional<WideInt> ApplyWide(Kind kind, WideInt x, WideInt y) {
  if (y == 0 && (kind == Kind::kDivide || kind == Kind::kModulo || kind == Kind::kCeilDivide)) {
    return std::nullopt;
  }
  switch (kind) {
    case Kind::kAdd:
      return x + y;
    case Kind::kSubtract:
      return x - y;
    case Kind::kMultiply:
      return x * y;
    case Kind::kDivide:
      return FloorDivide(x, y);
    case Kind::kModulo:
      return x - y * FloorDivide(x, y);
    case Kind::kCeilDivide:
      return -FloorDivide(-x, y);
    case Kind::kMin:
      return std::min(x, y);
    case Kind::kMax:
      return std::max(x, y);
    case Kind::kEqual:
      return x == y;
    case Kind::kNotEqual:
      return x != y;
    case Kind::kLess:
      return x < y;
    case Kind::kLessEqual:
      return x <= y;
    case Kind::kGreater:
      return x > y;
    case Kind::kGreaterEqual:
      return x >= y;
    case Kind::kAnd:
      return x != 0 && y != 0;
    case Kind::kOr:
      return x != 0 || y != 0;
    default:
      return std::nullopt;
  }
}

// Adds parentheses if the expression binds more loosely than `context`.
std::string Print(const Expr& expr, int context) {
  const auto operand = [&](int i, int precedence) { return Print(expr.operands()[i], precedence); };
  const auto bracket = [&](int precedence, const std::string& text) {
    return precedence < context ? "(" + text + ")" : text;
  };
  switch (expr.kind()) {
    case Kind::kNumber:
      return std::to_string(expr.number());
    case Kind::kName:
      return expr.name();
    case Kind::kOnRank:
      return fmt::format("{}[{}]", expr.name(), operand(0, 0));
    case Kind::kNegate:
      return "-" + operand(0, kUnaryPrecedence);
    case Kind::kNot:
      return "!" + operand(0, kUnaryPrecedence);
    case Kind::kDefined:
      return fmt::format("defined({})", operand(0, 0));
    case Kind::kSelect:
      return bracket(0, fmt::format("{} ? {} : {}", operand(0, 1), operand(1, 0), operand(2, 0)));
    default:
      break;
  }
  const Operator& op = *std::ranges::find(kOperators, expr.kind(), &Operator::kind);
  if (op.precedence == 0) {
    return fmt::format("{}({}, {})", op.spelling, operand(0, 0), operand(1, 0));
  }
  return bracket(op.precedence, fmt::format("{} {} {}", operand(0, op.precedence), op.spelling,
                                            operand(1, op.precedence + 1)));
}

Expr Balanced(std::span<const Expr> items, Kind kind, int64_t neutral) {
  if (items.size() <= 1) return items.empty() ? Expr(neutral) : items[0];
  const size_t half = items.size() / 2;
  return Expr::Apply(kind, {Balanced(items.first(half), kind, neutral),
                            Balanced(items.subspan(half), kind, neutral)});
}

}  // namespace

std::optional<int64_t> ApplyBinary(Kind kind, int64_t x, int64_t y) {
  const std::optional<WideInt> result = ApplyWide(kind, x, y);
  if (!result || *result != Saturate(*result)) return std::nullopt;
  return static_cast<int64_t>(*result);
}

Expr::Expr(int64_t number) : node_(std::make_shared<Node>(Node{Kind::kNumber, number})) {}

Expr Expr::Name(std::string name) {
  return Expr(std::make_shared<const Node>(Node{Kind::kName, 0, std::move(name)}));
}

Expr Expr::OnRank(std::string name, Expr rank) {
  return Expr(
      std::make_shared<const Node>(Node{Kind::kOnRank, 0, std::move(name), {std::move(rank)}}));
}

Expr Expr::Apply(Kind kind, std::vector<Expr> operands) {
  const bool constant = std::ranges::all_of(operands, &Expr::is_number);
  Expr result(std::make_shared<const Node>(Node{kind, 0, {}, std::move(operands)}));
  if (constant) {
    if (const std::optional<int64_t> value = Evaluate(result, nullptr)) return *value;
  }
  return result;
}

Kind Expr::kind() const { return node_->kind; }
int64_t Expr::number() const { return node_->number; }
const std::string& Expr::name() const { return node_->name; }
std::span<const Expr> Expr::operands() const { return node_->operands; }

bool Expr::SameAs(const Expr& other) const {
  return node_ == other.node_ ||
         (kind() == other.kind() && number() == other.number() && name() == other.name() &&
          std::ranges::equal(operands(), other.operands(), &Expr::SameAs));
}

std::string Expr::ToString() const { return Print(*this, 0); }

std::set<std::string> Expr::Names() const {
  std::set<std::string> names;
  ForEach([&](const Expr& part) {
    if (!part.name().empty()) names.insert(part.name());
  });
  return names;
}

void Expr::ForEach(const std::function<void(const Expr&)>& visit) const {
  for (const Expr& operand : operands()) operand.ForEach(visit);
  visit(*this);
}

Expr Expr::Rewrite(const std::function<Expr(const Expr&)>& replace) const {
  if (is_number()) return *this;
  if (kind() == Kind::kName) return replace(*this);
  std::vector<Expr> rewritten;
  for (const Expr& operand : operands()) rewritten.push_back(operand.Rewrite(replace));
  if (kind() == Kind::kOnRank) return replace(OnRank(name(), rewritten[0]));
  return Apply(kind(), std::move(rewritten));
}

Expr operator+(const Expr& x, const Expr& y) { return Expr::Apply(Kind::kAdd, {x, y}); }
Expr operator-(const Expr& x, const Expr& y) { return Expr::Apply(Kind::kSubtract, {x, y}); }
Expr operator*(const Expr& x, const Expr& y) { return Expr::Apply(Kind::kMultiply, {x, y}); }
Expr operator/(const Expr& x, const Expr& y) { return Expr::Apply(Kind::kDivide, {x, y}); }
Expr operator%(const Expr& x, const Expr& y) { return Expr::Apply(Kind::kModulo, {x, y}); }
Expr Equal(const Expr& x, const Expr& y) { return Expr::Apply(Kind::kEqual, {x, y}); }
Expr NotEqual(const Expr& x, const Expr& y) { return Expr::Apply(Kind::kNotEqual, {x, y}); }
Expr Less(const Expr& x, const Expr& y) { return Expr::Apply(Kind::kLess, {x, y}); }
Expr LessEqual(const Expr& x, const Expr& y) { return Expr::Apply(Kind::kLessEqual, {x, y}); }
Expr Not(const Expr& x) { return Expr::Apply(Kind::kNot, {x}); }
Expr And(const Expr& x, const Expr& y) { return Expr::Apply(Kind::kAnd, {x, y}); }
Expr Or(const Expr& x, const Expr& y) { return Expr::Apply(Kind::kOr, {x, y}); }
Expr Defined(const Expr& x) { return Expr::Apply(Kind::kDefined, {x}); }

Expr Select(const Expr& condition, const Expr& x, const Expr& y) {
  return Expr::Apply(Kind::kSelect, {condition, x, y});
}

Expr AllOf(std::span<const Expr> conditions) { return Balanced(conditions, Kind::kAnd, 1); }
Expr AnyOf(std::span<const Expr> conditions) { return Balanced(conditions, Kind::kOr, 0); }
Expr SumOf(std::span<const Expr> terms) { return Balanced(terms, Kind::kAdd, 0); }

Lookup LookupIn(const std::map<std::string, int64_t>& values) {
  return [&values](const std::string& name, std::optional<int64_t>) -> std::optional<int64_t> {
    const auto found = values.find(name);
    return found == values.end() ? std::nullopt : std::optional(found->second);
  };
}

std::optional<int64_t> Evaluate(const Expr& expr, const Lookup& lookup) {
  if (expr.is_number()) return expr.number();
  if (expr.kind() == Kind::kName) return lookup ? lookup(expr.name(), std::nullopt) : std::nullopt;
  const std::optional<int64_t> first = Evaluate(expr.operands()[0], lookup);
  if (expr.kind() == Kind::kDefined) return first.has_value();
  if (!first) return std::nullopt;
  switch (expr.kind()) {
    case Kind::kOnRank:
      return lookup ? lookup(expr.name(), first) : std::nullopt;
    case Kind::kNegate:
      return ApplyBinary(Kind::kSubtract, 0, *first);
    case Kind::kNot:
      return *first == 0;
    case Kind::kSelect:
      return Evaluate(expr.operands()[*first != 0 ? 1 : 2], lookup);
    default:
      break;
  }
  if (expr.kind() == Kind::kAnd && *first == 0) return 0;
  if (expr.kind() == Kind::kOr && *first != 0) return 1;
  const std::optional<int64_t> second = Evaluate(expr.operands()[1], lookup);
  return second ? ApplyBinary(expr.kind(), *first, *second) : std::nullopt;
}

}  // namespace ppc
