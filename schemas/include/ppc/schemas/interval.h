// Bounds on expressions by interval arithmetic. They are always sound, and need no solver.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "ppc/schemas/expression.h"

namespace ppc {

struct Interval {
  int64_t min = 0;
  int64_t max = 0;
};

// The range of every name. name[e] has the range of its name.
using Box = std::map<std::string, Interval>;

struct Bounds {
  Interval values;  // where the expression is defined
  bool always_defined = true;

  bool NeverTrue() const { return values.min == 0 && values.max == 0; }
  bool NeverFalse() const { return values.min > 0 || values.max < 0; }
};

Bounds Bound(const Expr& expr, const Box& box);

// An upper bound on `expr` over the points of `box` where all `conditions` hold, or 0 if that is
// larger. It splits the box until the bound is reached at a point, so the result is the exact
// maximum unless a fixed budget of work runs out first.
int64_t Maximize(const Expr& expr, const Box& box, std::span<const Expr> conditions);

}  // namespace ppc
