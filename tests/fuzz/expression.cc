// Any text is refused or parsed, and the intervals of what is parsed hold its values.
#include "ppc/schemas/interval.h"
#include "require.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ppc::SyntaxError error;
  const std::optional<ppc::Expr> expr = ppc::ParseExpression(ppc::fuzz::Bytes(data, size), error);
  if (!expr) {
    ppc::fuzz::Require(!error.message.empty() && static_cast<size_t>(error.offset) <= size,
                       "a refusal has a cause and a place");
    return 0;
  }
  ppc::fuzz::Require(!expr->ToString().empty(), "it can be printed");
  for (const ppc::Interval range : {ppc::Interval{-3, 4}, {1, 1}, {INT64_MIN, INT64_MAX}}) {
    ppc::Box box;
    for (const std::string& name : expr->Names()) box[name] = range;
    const ppc::Bounds bounds = ppc::Bound(*expr, box);
    for (const size_t parity : {0, 1}) {
      const auto value = ppc::Evaluate(*expr, [&](const std::string& name, auto) {
        return name.size() % 2 == parity ? range.min : range.max;
      });
      ppc::fuzz::Require(value ? bounds.values.min <= *value && *value <= bounds.values.max
                               : !bounds.always_defined,
                         "the bounds hold the value");
    }
  }
  return 0;
}
