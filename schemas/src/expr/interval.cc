#include "ppc/schemas/interval.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <tuple>
#include <utility>

#include "expr/operators.h"
#include "ppc/schemas/arithmetic.h"

namespace ppc {
namespace {

using Kind = Expr::Kind;

constexpr Bounds kUndefined = {{0, 0}, false};

Bounds Hull(std::initializer_list<WideInt> values) {
  const auto [low, high] = std::minmax(values);
  return {{Saturate(low), Saturate(high)}, low >= kMinInt && high <= kMaxInt};
}

Bounds Union(const Bounds& x, const Bounds& y) {
  return {{std::min(x.values.min, y.values.min), std::max(x.values.max, y.values.max)},
          x.always_defined && y.always_defined};
}

Bounds Truth(bool always, bool never) { return {{always ? 1 : 0, never ? 0 : 1}}; }

// The divisor has one sign.
Bounds DivideBySigned(Kind kind, Interval x, Interval y) {
  if (kind == Kind::kModulo) {
    if (y.min > 0) return {{0, x.min >= 0 ? std::min(x.max, y.max - 1) : y.max - 1}};
    return {{y.min + 1, 0}};
  }
  const auto divide = [&](WideInt a, WideInt b) {
    return kind == Kind::kDivide ? FloorDivide(a, b) : -FloorDivide(-a, b);
  };
  return Hull(
      {divide(x.min, y.min), divide(x.min, y.max), divide(x.max, y.min), divide(x.max, y.max)});
}

Bounds Divide(Kind kind, Interval x, Interval y) {
  if (y.min > 0 || y.max < 0) return DivideBySigned(kind, x, y);
  Bounds result = kUndefined;
  if (y.min < 0) result = Union(result, DivideBySigned(kind, x, {y.min, -1}));
  if (y.max > 0) result = Union(result, DivideBySigned(kind, x, {1, y.max}));
  return result;
}

Bounds BoundBinary(Kind kind, Interval x, Interval y) {
  if (x.min == x.max && y.min == y.max) {
    const std::optional<int64_t> value = ApplyBinary(kind, x.min, y.min);
    return value ? Bounds{{*value, *value}} : kUndefined;
  }
  const WideInt low = x.min;
  const WideInt high = x.max;
  const bool disjoint = x.max < y.min || y.max < x.min;
  switch (kind) {
    case Kind::kAdd:
      return Hull({low + y.min, high + y.max});
    case Kind::kSubtract:
      return Hull({low - y.max, high - y.min});
    case Kind::kMultiply:
      return Hull({low * y.min, low * y.max, high * y.min, high * y.max});
    case Kind::kMin:
      return {{std::min(x.min, y.min), std::min(x.max, y.max)}};
    case Kind::kMax:
      return {{std::max(x.min, y.min), std::max(x.max, y.max)}};
    case Kind::kEqual:
      return Truth(false, disjoint);
    case Kind::kNotEqual:
      return Truth(disjoint, false);
    case Kind::kLess:
      return Truth(x.max < y.min, x.min >= y.max);
    case Kind::kLessEqual:
      return Truth(x.max <= y.min, x.min > y.max);
    case Kind::kGreater:
      return BoundBinary(Kind::kLess, y, x);
    case Kind::kGreaterEqual:
      return BoundBinary(Kind::kLessEqual, y, x);
    default:
      return Divide(kind, x, y);
  }
}

Bounds AsCondition(const Bounds& x) {
  return {Truth(x.NeverFalse(), x.NeverTrue()).values, x.always_defined};
}

// The bounds of `expr` where its first operand, bounded by `first`, is defined.
Bounds BoundRest(const Expr& expr, const Bounds& first, const Box& box) {
  const auto operand = [&](int i) { return Bound(expr.operands()[i], box); };
  switch (expr.kind()) {
    case Kind::kOnRank:
      return {box.at(expr.name())};
    case Kind::kNegate:
      return BoundBinary(Kind::kSubtract, {0, 0}, first.values);
    case Kind::kNot:
      return Truth(first.NeverTrue(), first.NeverFalse());
    case Kind::kSelect:
      if (first.NeverFalse()) return operand(1);
      return first.NeverTrue() ? operand(2) : Union(operand(1), operand(2));
    case Kind::kAnd:
      if (first.NeverTrue()) return {{0, 0}};
      return first.NeverFalse() ? AsCondition(operand(1))
                                : Union({{0, 0}}, AsCondition(operand(1)));
    case Kind::kOr:
      if (first.NeverFalse()) return {{1, 1}};
      return first.NeverTrue() ? AsCondition(operand(1)) : Union({{1, 1}}, AsCondition(operand(1)));
    default:
      break;
  }
  const Bounds second = operand(1);
  Bounds result = BoundBinary(expr.kind(), first.values, second.values);
  result.always_defined &= second.always_defined;
  return result;
}

// Branch and bound: always split the box with the highest bound.
class Maximizer {
 public:
  Maximizer(Expr expr, Expr condition) : expr_(std::move(expr)), condition_(std::move(condition)) {
    And(expr_, condition_).ForEach([&](const Expr&) { ++cost_per_box_; });
  }

  int64_t Run(const Box& whole) {
    constexpr int64_t kBudget = 1'000'000;  // expression nodes, over all boxes
    Consider(whole);
    for (int64_t spent = 0; !open_.empty() && open_.top().bound > reached_;) {
      spent += cost_per_box_;
      if (spent > kBudget) return open_.top().bound;
      Box box = open_.top().box;
      open_.pop();
      Split(box);
    }
    return reached_;
  }

 private:
  struct Candidate {
    int64_t bound;
    int64_t age;  // so that the order does not depend on the standard library
    Box box;
    bool operator<(const Candidate& other) const {
      return std::tie(bound, age) < std::tie(other.bound, other.age);
    }
  };

  void Consider(const Box& box) {
    if (Bound(condition_, box).NeverTrue()) return;
    const Lookup corner = [&](const std::string& name, auto) { return box.at(name).max; };
    if (Evaluate(condition_, corner).value_or(0) != 0) {
      reached_ = std::max(reached_, Evaluate(expr_, corner).value_or(0));
    }
    open_.push({Bound(expr_, box).values.max, ++age_, box});
  }

  // Halves the range that is widest for its magnitude, since sizes are mostly products.
  void Split(Box& box) {
    Interval* widest = nullptr;
    double widest_spread = 0;
    for (auto& [name, range] : box) {
      const auto width = static_cast<double>(WideInt{range.max} - range.min);
      const double spread = width / (std::abs(static_cast<double>(range.min)) + 1);
      if (spread > widest_spread) std::tie(widest, widest_spread) = std::pair(&range, spread);
    }
    if (widest == nullptr) return;  // a single point, which Consider has evaluated
    const Interval whole = *widest;
    const int64_t middle = Saturate(FloorDivide(WideInt{whole.min} + whole.max, 2));
    for (const Interval half : {Interval{whole.min, middle}, Interval{middle + 1, whole.max}}) {
      *widest = half;
      Consider(box);
    }
  }

  Expr expr_;
  Expr condition_;
  int64_t cost_per_box_ = 0;
  int64_t reached_ = 0;
  int64_t age_ = 0;
  std::priority_queue<Candidate> open_;
};

}  // namespace

Bounds Bound(const Expr& expr, const Box& box) {
  if (expr.is_number()) return {{expr.number(), expr.number()}};
  if (expr.kind() == Kind::kName) return {box.at(expr.name())};
  const Bounds first = Bound(expr.operands()[0], box);
  if (expr.kind() == Kind::kDefined) return Truth(first.always_defined, false);
  Bounds result = BoundRest(expr, first, box);
  result.always_defined &= first.always_defined;
  return result;
}

int64_t Maximize(const Expr& expr, const Box& box, std::span<const Expr> conditions) {
  // Only the conditions that are linked to the expression through shared names can bear on it.
  std::set<std::string> names = expr.Names();
  std::vector<Expr> linked;
  std::vector<bool> taken(conditions.size());
  for (bool grew = !names.empty(); std::exchange(grew, false);) {
    for (size_t i = 0; i < conditions.size(); ++i) {
      if (taken[i]) continue;
      std::set<std::string> own = conditions[i].Names();
      if (std::ranges::none_of(own, [&](const auto& name) { return names.contains(name); })) {
        continue;
      }
      names.merge(own);
      linked.push_back(conditions[i]);
      taken[i] = grew = true;
    }
  }
  Box relevant;
  for (const std::string& name : names) relevant[name] = box.at(name);
  return Maximizer(expr, AllOf(linked)).Run(relevant);
}

}  // namespace ppc
