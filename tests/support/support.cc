#include "support.h"

#include <fmt/ranges.h>

#include <set>

namespace ppc::test {

std::string Codes(const Diagnostics& diagnostics) {
  std::set<std::string_view> names;
  for (const Diagnostic& each : diagnostics.all()) {
    if (each.severity == Severity::kError) names.insert(CodeName(each.code));
  }
  return names.empty() ? "ok" : fmt::format("{}", fmt::join(names, " "));
}

Diagnostics Check(const std::string& model) {
  try {
    return CompileAndVerify(ParseModel(model)).diagnostics;
  } catch (const Error& error) {
    return error.diagnostics();
  }
}

PlanFile PlanOf(const std::string& model) { return CompileOrThrow(ParseModel(model)); }

std::string TwoLayers(const std::string& sent, const std::string& received,
                      const std::string& rest) {
  return fmt::format(R"(layers {{ name: "front" outputs: [{}] }}
layers {{ name: "back" inputs: [{}] outputs {{ dtype: F32 requires_grad: true }} }}
{})",
                     sent, received, rest);
}

std::string Shapes(const std::string& sent, const std::string& received, const std::string& rest) {
  const auto tensor = [](const std::string& size) {
    return fmt::format(R"({{ dtype: F32 shape: "{}" requires_grad: true }})", size);
  };
  return TwoLayers(tensor(sent), tensor(received), rest);
}

std::string Chain(const std::vector<LayerCost>& costs, const std::string& rest) {
  const std::string tensor = R"({ name: "h" dtype: F32 shape: ["b", "64"] requires_grad: true })";
  std::string text;
  for (size_t i = 0; i < costs.size(); ++i) {
    const LayerCost& cost = costs[i];
    text += fmt::format(
        "layers {{ name: \"l{}\" {} outputs {} cost {{ forward_us: {} backward_input_us: {} "
        "backward_weight_us: {} "
        "activation_bytes: {} weight_grad_bytes: {} parameter_bytes: {} }} }}\n",
        i, i > 0 ? "inputs " + tensor : "",
        i + 1 < costs.size() ? tensor : "{ dtype: F32 requires_grad: true }", cost.forward,
        cost.input, cost.weight, cost.held, cost.held_for_weight, cost.parameters);
  }
  return text + rest;
}

std::string Setup(int ranks, int microbatches, const std::string& cluster_extra) {
  return fmt::format(
      "cluster {{ nodes: 1 devices_per_node: {0} pipeline: {0} {1} }} batch {{ micro: 2 "
      "accumulation: {2} }}\n",
      ranks, cluster_extra, microbatches);
}

int64_t WitnessOf(const Diagnostic& diagnostic, const std::string& name) {
  for (const auto& [key, value] : diagnostic.witness) {
    if (key == name) return value;
  }
  return -1;
}

std::string RandomExpression(Dice& dice, const std::vector<std::string>& names, int depth) {
  if (depth == 0 || dice.OneIn(6)) {
    return dice.OneIn(3) ? std::to_string(dice.Between(-2, 5)) : dice.Pick(names);
  }
  const std::string x = RandomExpression(dice, names, depth - 1);
  const std::string y = RandomExpression(dice, names, depth - 1);
  switch (dice.Between(0, 9)) {
    case 0:
      return fmt::format("{}({})", dice.Pick<std::string>({"-", "!"}), x);
    case 1:
      return fmt::format("{}({}, {})", dice.Pick<std::string>({"min", "max", "ceil_div"}), x, y);
    case 2:
      return fmt::format("({} ? {} : {})", x, y, RandomExpression(dice, names, depth - 1));
    case 3:
    case 4:
      return fmt::format("({} {} {})", x,
                         dice.Pick<std::string>({"==", "!=", "<", "<=", ">", ">=", "&&", "||"}), y);
    default:
      return fmt::format("({} {} {})", x, dice.Pick<std::string>({"+", "+", "-", "*", "/", "%"}),
                         y);
  }
}

}  // namespace ppc::test
