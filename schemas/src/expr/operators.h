// The one table of the expression language's operators, and what each computes.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "ppc/schemas/expression.h"

namespace ppc {

struct Operator {
  std::string_view spelling;
  Expr::Kind kind;
  int precedence;  // higher binds tighter; 0 for a function
};

// Longer spellings come before their prefixes.
inline constexpr Operator kOperators[] = {
    {"||", Expr::Kind::kOr, 1},        {"&&", Expr::Kind::kAnd, 2},
    {"==", Expr::Kind::kEqual, 3},     {"!=", Expr::Kind::kNotEqual, 3},
    {"<=", Expr::Kind::kLessEqual, 4}, {">=", Expr::Kind::kGreaterEqual, 4},
    {"<", Expr::Kind::kLess, 4},       {">", Expr::Kind::kGreater, 4},
    {"+", Expr::Kind::kAdd, 5},        {"-", Expr::Kind::kSubtract, 5},
    {"*", Expr::Kind::kMultiply, 6},   {"/", Expr::Kind::kDivide, 6},
    {"%", Expr::Kind::kModulo, 6},     {"min", Expr::Kind::kMin, 0},
    {"max", Expr::Kind::kMax, 0},      {"ceil_div", Expr::Kind::kCeilDivide, 0},
};
inline constexpr int kUnaryPrecedence = 7;

// Nothing on overflow or division by zero.
std::optional<int64_t> ApplyBinary(Expr::Kind kind, int64_t x, int64_t y);

}  // namespace ppc
