// Files of format version 1, as they are read today.
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/limits.h"
#include "support/support.h"

namespace ppc::test {
namespace {

const std::string kFolder = PPC_FIXTURES "/v1/";

// The text plan, with the first `from` replaced, and the line of that.
std::pair<PlanFile, int> Edited(const std::string& from, const std::string& to) {
  std::string text = ReadFile(kFolder + "plan.txtpb", limits::kPlanFileBytes);
  const size_t place = text.find(from);
  REQUIRE(place != std::string::npos);
  const auto line = std::ranges::count(text.substr(0, place), '\n') + 1;
  return {ParsePlan(text.replace(place, from.size(), to)), static_cast<int>(line)};
}

TEST_SUITE("migration") {
  TEST_CASE("an old plan becomes the plan that its model compiles to") {
    for (const std::string encoding : {"pb", "txtpb"}) {
      const VerifiedPlan old = LoadVerifiedPlan(kFolder + "plan." + encoding);
      const Verdict fresh = Verify(CompileOrThrow(ReadModel(kFolder + "model." + encoding)));
      REQUIRE(fresh.plan);
      CHECK(old.Digest() == fresh.plan->Digest());
      CHECK(Verify(ParsePlan(Encode(old.plan(), Encoding::kBinary))).plan->Digest() ==
            old.Digest());
    }
  }

  TEST_CASE("a fault in an old plan stays one, at its own line") {
    const auto [file, line] = Edited("kind: REDUCE_GRADIENTS", "kind: REDUCE_NORM");
    const Diagnostics found = Verify(file).diagnostics;
    REQUIRE_FALSE(found.ok());
    CHECK(found.all()[0].locations[0].line == line);
    CHECK(Codes(Verify(Edited("ops { kind: REDUCE_LOSS }", "").first).diagnostics) ==
          "collective-mismatch");
    CHECK(
        Codes(Verify(Edited("kind: REDUCE_TIE", "kind: REDUCE_TIE index: 1").first).diagnostics) ==
        "bad-input");
  }

  TEST_CASE("a new plan cannot hold the old kinds") {
    std::string text = Encode(*ReadPlan(kFolder + "plan.pb").plan, Encoding::kText);
    const std::string kind = "kind: FORWARD";
    text.replace(text.find(kind), kind.size(), "kind: REDUCE_LOSS");
    CHECK(Codes(Verify(ParsePlan(text)).diagnostics) == "bad-input");
  }
}

}  // namespace
}  // namespace ppc::test
