// A precedence-climbing parser for the expression language.
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include "expr/operators.h"
#include "ppc/schemas/expression.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

using Kind = Expr::Kind;

// What people write by the habits of other languages.
constexpr std::pair<std::string_view, std::string_view> kHabits[] = {
    {"//", "write `/`, which rounds down"},
    {"**", "there is no power operator"},
    {"^", "there is no power operator"},
    {"=", "write `==` to compare"},
    {"and", "write `&&`"},
    {"or", "write `||`"},
    {"&", "write `&&`"},
    {"|", "write `||`"},
    {",", "give each dimension its own string, and write numbers without commas"},
};

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  // Throws SyntaxError.
  Expr ParseWhole() {
    if (std::ssize(text_) > limits::kExpressionCharacters) {
      Fail(fmt::format("it is longer than the limit of {} characters",
                       Grouped(limits::kExpressionCharacters)));
    }
    Expr expr = ParseSelect();
    if (!Rest().empty()) Unexpected("an operator");
    return expr;
  }

 private:
  Expr ParseSelect() {
    Deepen();
    Expr expr = ParseBinary(1);
    if (Take("?")) {
      const Expr if_true = ParseSelect();
      Expect(":");
      expr = Select(expr, if_true, ParseSelect());
    }
    --depth_;
    return expr;
  }

  Expr ParseBinary(int lowest) {
    Expr left = ParseUnary();
    while (const Operator* op = PeekOperator()) {
      if (op->precedence < lowest) break;
      at_ += op->spelling.size();
      left = Expr::Apply(op->kind, {left, ParseBinary(op->precedence + 1)});
    }
    return left;
  }

  Expr ParseUnary() {
    const bool negate = Take("-");
    const bool invert = !negate && Take("!");
    if (!negate && !invert && !Take("+")) return ParsePrimary();
    Deepen();
    Expr operand = ParseUnary();
    --depth_;
    if (negate || invert) return Expr::Apply(negate ? Kind::kNegate : Kind::kNot, {operand});
    return operand;
  }

  Expr ParsePrimary() {
    if (Take("(")) {
      Expr inner = ParseSelect();
      Expect(")");
      return inner;
    }
    const std::string_view word = PeekWord();
    if (word.empty()) Unexpected("a number, a name or `(`");
    if (std::isdigit(static_cast<unsigned char>(word[0]))) return ParseNumber(word);
    const size_t start = at_;
    at_ += word.size();
    if (Take("[")) {
      Expr rank = ParseSelect();
      Expect("]");
      return Expr::OnRank(std::string(word), std::move(rank));
    }
    return Take("(") ? ParseCall(word, start) : Expr::Name(std::string(word));
  }

  Expr ParseNumber(std::string_view word) {
    int64_t number = 0;
    const auto [end, status] = std::from_chars(word.begin(), word.end(), number);
    if (status != std::errc()) Fail(Quoted(word) + " does not fit in 64 bits");
    if (end != word.end()) Fail(Quoted(word) + " is not a whole number in plain digits");
    at_ += word.size();
    return number;
  }

  Expr ParseCall(std::string_view name, size_t start) {
    const Operator* function = std::ranges::find(kOperators, name, &Operator::spelling);
    if (function == std::end(kOperators)) {
      at_ = start;
      Fail(Quoted(name) + " is not a function; the functions are min, max and ceil_div");
    }
    const Expr first = ParseSelect();
    Expect(",");
    const Expr second = ParseSelect();
    Expect(")");
    return Expr::Apply(function->kind, {first, second});
  }

  const Operator* PeekOperator() {
    const std::string_view rest = Rest();
    if (rest.starts_with("//") || rest.starts_with("**")) return nullptr;
    for (const Operator& op : kOperators) {
      if (op.precedence > 0 && rest.starts_with(op.spelling)) return &op;
    }
    return nullptr;
  }

  // A name, or all that was meant as one number.
  std::string_view PeekWord() {
    const std::string_view rest = Rest();
    const bool numeric = !rest.empty() && std::isdigit(static_cast<unsigned char>(rest[0]));
    const auto end = std::ranges::find_if_not(rest, [&](unsigned char c) {
      return (c < 0x80 && std::isalnum(c)) || c == '_' || (numeric && c == '.');
    });
    return rest.substr(0, end - rest.begin());
  }

  std::string_view Rest() {
    at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size());
    return text_.substr(at_);
  }

  bool Take(std::string_view token) {
    if (!Rest().starts_with(token)) return false;
    at_ += token.size();
    return true;
  }

  void Expect(std::string_view token) {
    if (!Take(token)) Unexpected(Quoted(token));
  }

  void Deepen() {
    if (++depth_ <= limits::kExpressionDepth) return;
    Fail(fmt::format("it nests deeper than the limit of {}", limits::kExpressionDepth));
  }

  [[noreturn]] void Unexpected(std::string_view wanted) {
    const std::string_view rest = Rest();
    if (rest.empty()) Fail(fmt::format("it ends where {} should follow", wanted));
    std::string message = fmt::format("expected {}, but found {}", wanted, Quoted(rest));
    for (const auto& [habit, advice] : kHabits) {
      if (rest.starts_with(habit)) Fail(fmt::format("{}; {}", message, advice));
    }
    Fail(std::move(message));
  }

  [[noreturn]] void Fail(std::string message) const {
    throw SyntaxError{static_cast<int>(at_), std::move(message)};
  }

  std::string_view text_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace

std::optional<Expr> ParseExpression(std::string_view text, SyntaxError& error) {
  try {
    return Parser(text).ParseWhole();
  } catch (const SyntaxError& thrown) {
    error = thrown;
    return std::nullopt;
  }
}

}  // namespace ppc
