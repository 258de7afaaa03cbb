#include "ppc/verifier/prover.h"

#include <doctest/doctest.h>

#include <string>

namespace ppc::test {
namespace {

using Kind = Answer::Kind;

constexpr const char* kTriangle = "x < y && y < z && z < x";

Query Ask(const std::string& condition) {
  SyntaxError error;
  return {{{"x", {1, 100'000}}, {"y", {1, 100'000}}, {"z", {1, 100'000}}},
          {ParseExpression(condition, error).value()}};
}

TEST_SUITE("prover") {
  constexpr int64_t kLimit = 50'000;

  TEST_CASE("one undecided query ends the hard work, and easy ones are answered after it") {
    Prover prover(kLimit);
    for (int i = 0; i < 15; ++i) {
      CHECK(prover.Solve(Ask("x*x*x + y*y*y == z*z*z")).kind == Kind::kUnknown);
    }
    CHECK(prover.running_short());
    CHECK(prover.work_done() >= 2 * kLimit);
    CHECK(prover.work_done() < 3 * kLimit);
    CHECK(prover.Solve(Ask("x + y != y + x")).kind == Kind::kImpossible);
  }

  TEST_CASE("hard queries that succeed share one budget too") {
    constexpr int64_t kSmallLimit = 2'000;
    Prover prover(kSmallLimit);
    int answered = 0;
    while (prover.SolveWithZ3(Ask(kTriangle)).kind == Kind::kImpossible) REQUIRE(++answered < 1000);
    CHECK(answered > 5);
    CHECK(prover.running_short());
    CHECK(prover.work_done() < 10 * kSmallLimit);
  }

  TEST_CASE("easy queries never use up the budget") {
    Prover prover(kLimit);
    for (int i = 0; prover.work_done() < 7 * kLimit; ++i) {
      REQUIRE(i < 100'000);
      REQUIRE(prover.Solve(Ask(kTriangle)).kind == Kind::kImpossible);
    }
    CHECK_FALSE(prover.running_short());
  }
}

}  // namespace
}  // namespace ppc::test
