#include "model/analyze_collectives.h"

#include <fmt/format.h>

namespace ppc {
namespace {

using Given = v1::Collective;

void CheckFields(const Given& given, bool in_layer, const Location& where, Diagnostics& out) {
  const auto refuse = [&](std::string message, std::string help) {
    out.Error(Code::kBadInput, std::move(message)).At(where).Help(std::move(help));
  };
  for (const auto& [field, known] : {std::pair{"kind", Given::Kind_IsValid(given.kind())},
                                     {"group", Given::Group_IsValid(given.group())},
                                     {"phase", Given::Phase_IsValid(given.phase())},
                                     {"pass", Given::Pass_IsValid(given.pass())}}) {
    if (known) continue;
    refuse(fmt::format("`{}` has a number that is none of its values", field),
           "write the value by name; docs/model-format.md lists them");
  }
  if (!given.has_tensor() && given.kind() != Given::BARRIER) {
    refuse("the collective has no tensor",
           "declare what each member passes in, or set kind to BARRIER");
  } else if (in_layer && given.kind() == Given::ALL_TO_ALL && given.tensor().shape().empty()) {
    refuse("the all-to-all's tensor has no rows to deal out",
           "make its first size the most rows that a member sends");
  }
  if (given.kind() == Given::BROADCAST && given.root().empty()) {
    refuse("the broadcast has no root", "set root to a global rank, such as \"0\"");
  } else if (given.kind() != Given::BROADCAST && !given.root().empty()) {
    refuse("the collective has a root, but is not a broadcast",
           "set kind to BROADCAST, or remove the root");
  }
  if (in_layer && given.phase() != Given::TRAIN) {
    refuse("a layer's collective cannot have a phase",
           "remove it: those of the forward pass run in evaluation too");
  } else if (!in_layer && given.training_only()) {
    refuse("the trainer's collective is training_only", "remove that, and set its phase");
  } else if (!in_layer && given.pass() != Given::FORWARD) {
    refuse("the trainer's collective has a pass, but runs after the step",
           "remove it, or move the collective into a layer");
  }
}

}  // namespace

std::string NameOf(const Given& given, int index) {
  return given.name().empty() ? fmt::format("#{}", index) : given.name();
}

CollectiveSpec AnalyzeCollective(const Given& given, int index, Scope scope, const Job& job,
                                 const Location& where, Diagnostics& out) {
  CheckFields(given, scope == Scope::kLayerCollectives, where, out);
  CollectiveSpec spec{.name = NameOf(given, index),
                      .kind = static_cast<CollectiveKind>(given.kind()),
                      .group = static_cast<Group>(given.group()),
                      .phase = static_cast<Phase>(given.phase()),
                      .pass = static_cast<Pass>(given.pass()),
                      .training_only = given.training_only()};
  const auto parse = [&](const std::string& text) {
    return AnalyzeExpression(text, scope, job, where, out);
  };
  if (given.has_tensor()) spec.tensor = AnalyzeTensor(given.tensor(), scope, job, where, out);
  if (spec.kind == CollectiveKind::kBarrier) spec.tensor.reset();
  if (!given.root().empty()) spec.root = parse(given.root());
  if (!given.when().empty()) spec.when = parse(given.when()).value_or(1);
  return spec;
}

}  // namespace ppc
