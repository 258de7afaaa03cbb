// The integer expressions of shapes, conditions and roots. model.proto has the grammar.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ppc {

// An immutable tree; copies share it.
class Expr {
 public:
  enum class Kind {
    kNumber,
    kName,
    kOnRank,  // name[operand]
    kNegate,
    kNot,
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,
    kModulo,
    kCeilDivide,
    kMin,
    kMax,
    kEqual,
    kNotEqual,
    kLess,
    kLessEqual,
    kGreater,
    kGreaterEqual,
    kAnd,
    kOr,
    kSelect,
    // 1 where the operand has a value, else 0. It has no syntax: proofs use it.
    kDefined,
  };

  Expr() : Expr(0) {}
  Expr(int64_t number);  // NOLINT(google-explicit-constructor): `size < 0` should read naturally
  static Expr Name(std::string name);
  static Expr OnRank(std::string name, Expr rank);
  // Folds constants, where the result is defined.
  static Expr Apply(Kind kind, std::vector<Expr> operands);

  Kind kind() const;
  bool is_number() const { return kind() == Kind::kNumber; }
  int64_t number() const;
  const std::string& name() const;
  std::span<const Expr> operands() const;

  // Whether the two are written alike.
  bool SameAs(const Expr& other) const;
  std::string ToString() const;
  // Every name in the expression, with or without an index.
  std::set<std::string> Names() const;
  // Calls `visit` on each subexpression, operands first.
  void ForEach(const std::function<void(const Expr&)>& visit) const;
  // Rebuilds the tree, operands first, with what `replace` returns for each name or name[e].
  Expr Rewrite(const std::function<Expr(const Expr&)>& replace) const;

 private:
  struct Node;
  explicit Expr(std::shared_ptr<const Node> node) : node_(std::move(node)) {}
  std::shared_ptr<const Node> node_;
};

Expr operator+(const Expr& x, const Expr& y);
Expr operator-(const Expr& x, const Expr& y);
Expr operator*(const Expr& x, const Expr& y);
Expr operator/(const Expr& x, const Expr& y);
Expr operator%(const Expr& x, const Expr& y);
Expr Equal(const Expr& x, const Expr& y);
Expr NotEqual(const Expr& x, const Expr& y);
Expr Less(const Expr& x, const Expr& y);
Expr LessEqual(const Expr& x, const Expr& y);
Expr Not(const Expr& x);
Expr And(const Expr& x, const Expr& y);
Expr Or(const Expr& x, const Expr& y);
Expr Select(const Expr& condition, const Expr& x, const Expr& y);
Expr Defined(const Expr& x);
// These build balanced trees, so that a long list stays shallow.
Expr AllOf(std::span<const Expr> conditions);
Expr AnyOf(std::span<const Expr> conditions);
Expr SumOf(std::span<const Expr> terms);

struct SyntaxError {
  int offset = 0;  // from 0
  std::string message;
};
std::optional<Expr> ParseExpression(std::string_view text, SyntaxError& error);

// The value of a name, or of name[rank]. Nothing means that it has none.
using Lookup =
    std::function<std::optional<int64_t>(const std::string& name, std::optional<int64_t> rank)>;
// The result refers to `values`.
Lookup LookupIn(const std::map<std::string, int64_t>& values);

// Nothing where the expression overflows, divides by zero or uses a name with no value.
// `&&`, `||` and `?:` evaluate only the operands that they need.
std::optional<int64_t> Evaluate(const Expr& expr, const Lookup& lookup);

}  // namespace ppc
