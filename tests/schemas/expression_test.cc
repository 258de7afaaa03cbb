#include "ppc/schemas/interval.h"
#include "ppc/verifier/prover.h"
#include "support/support.h"

namespace ppc::test {
namespace {

Expr Parsed(const std::string& text) {
  SyntaxError error;
  const std::optional<Expr> expr = ParseExpression(text, error);
  REQUIRE_MESSAGE(expr, text, ": ", error.message);
  return *expr;
}

std::string Refusal(const std::string& text) {
  SyntaxError error;
  REQUIRE_FALSE(ParseExpression(text, error));
  return error.message;
}

std::optional<int64_t> ValueOf(const std::string& text, const Values& values = {}) {
  return Evaluate(Parsed(text), LookupIn(values));
}

TEST_SUITE("expressions") {
  TEST_CASE("operators have C's precedence, and division rounds down") {
    CHECK(ValueOf("1 + 2 * 3") == 7);
    CHECK(ValueOf("10 - 3 - 2") == 5);
    CHECK(ValueOf("1 < 2 == 1") == 1);
    CHECK(ValueOf("1 || 0 && 0") == 1);
    CHECK(ValueOf("0 ? 1 : 0 ? 2 : 3") == 3);
    CHECK(ValueOf("-7 / 2") == -4);
    CHECK(ValueOf("-7 % 2") == 1);
    CHECK(ValueOf("7 % -2") == -1);
    CHECK(ValueOf("ceil_div(-7, 2)") == -3);
    CHECK(ValueOf("!5 + min(2, max(9, 1))") == 2);
  }

  TEST_CASE("overflow and division by zero have no value, unless they are guarded") {
    CHECK_FALSE(ValueOf("9223372036854775807 + 1"));
    CHECK_FALSE(ValueOf("(-9223372036854775807 - 1) / -1"));
    CHECK_FALSE(ValueOf("8 / s", {{"s", 0}}));
    CHECK(ValueOf("s && 8 / s", {{"s", 0}}) == 0);
    CHECK(ValueOf("s ? 8 / s : 3", {{"s", 0}}) == 3);
  }

  TEST_CASE("a syntax error names its cause") {
    CHECK(Refusal("b *").find("ends where") != std::string::npos);
    CHECK(Refusal("s // 2").find("write `/`") != std::string::npos);
    CHECK(Refusal("b, 8").find("own string") != std::string::npos);
    CHECK(Refusal("1.5").find("whole number") != std::string::npos);
    CHECK(Refusal("99999999999999999999").find("64 bits") != std::string::npos);
    CHECK(Refusal("pow(2, 3)").find("not a function") != std::string::npos);
    CHECK(Refusal(std::string(200, '(') + "1" + std::string(200, ')')).find("deeper") !=
          std::string::npos);
    CHECK(Refusal(std::string(5000, '1')).find("longer") != std::string::npos);
  }

  TEST_CASE("printing, intervals, the maximum and Z3 all agree with brute force") {
    Dice dice(1);
    Prover prover(5'000'000);
    int examples = 0;
    int impossible = 0;
    for (int trial = 0; trial < 500; ++trial) {
      const std::string text = RandomExpression(dice, {"x", "y"}, 3);
      CAPTURE(text);
      const Expr expr = Parsed(text);
      const Expr condition = Parsed(RandomExpression(dice, {"x", "y"}, 2));
      REQUIRE(Parsed(expr.ToString()).SameAs(expr));
      // Some ranges lie where products overflow.
      const int64_t base = dice.OneIn(5) ? int64_t{3'037'000'497} : dice.Between(-4, 3);
      const Box box = {{"x", {base, base + dice.Between(0, 5)}},
                       {"y", {base - 2, base + dice.Between(0, 4)}}};
      const Bounds bounds = Bound(expr, box);
      const Expr wanted = dice.OneIn(4) ? Not(Defined(expr)) : expr;
      int64_t largest = 0;
      std::optional<Values> first;
      for (int64_t x = box.at("x").min; x <= box.at("x").max; ++x) {
        for (int64_t y = box.at("y").min; y <= box.at("y").max; ++y) {
          const Values values = {{"x", x}, {"y", y}};
          const std::optional<int64_t> value = Evaluate(expr, LookupIn(values));
          REQUIRE((value ? bounds.values.min <= *value && *value <= bounds.values.max
                         : !bounds.always_defined));
          if (Evaluate(condition, LookupIn(values)).value_or(0) == 0) continue;
          largest = std::max(largest, value.value_or(0));
          if (!first && Evaluate(wanted, LookupIn(values)).value_or(0) != 0) first = values;
        }
      }
      const bool linked = expr.Names().size() == 2 && !condition.Names().empty();
      const int64_t bound = Maximize(expr, box, std::span(&condition, 1));
      CHECK((linked ? bound == largest : bound >= largest));

      const Query query{{{"x", box.at("x")}, {"y", box.at("y")}}, {condition, wanted}};
      const Answer by_z3 = prover.SolveWithZ3(query);
      if (by_z3.kind != Answer::Kind::kUnknown) {
        CHECK((by_z3.kind == Answer::Kind::kExample) == first.has_value());
        ++(first ? examples : impossible);
      }
      const Answer answer = prover.Solve(query);
      REQUIRE(answer.kind == (first ? Answer::Kind::kExample : Answer::Kind::kImpossible));
      if (first) CHECK(answer.example == *first);
    }
    CHECK(examples > 150);
    CHECK(impossible > 100);
  }

  TEST_CASE("a token budget bounds a buffer exactly") {
    const Expr budget = Parsed("b * s <= 8192");
    CHECK(Maximize(Parsed("b * s * 4096"), {{"b", {1, 64}}, {"s", {1, 8192}}},
                   std::span(&budget, 1)) == 8192 * 4096);
  }
}

}  // namespace
}  // namespace ppc::test
