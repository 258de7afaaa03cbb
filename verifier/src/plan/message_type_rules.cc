// Neighbouring layers have been proved to agree. So if each end of a message carries what its own
// layer declares, the two ends agree, and both agree with what the layers really do.
#include <fmt/format.h>

#include <algorithm>

#include "plan/plan_rules.h"
#include "ppc/schemas/model_locations.h"
#include "ppc/schemas/plan.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

void CheckEnd(const PlanProgram& plan, int rank, int index, const SourceMap& model_source,
              AgreementRule& agreement) {
  const Op& op = plan.rank(rank).ops[index];
  const Action action = *ActionOf(op, plan.plan);
  const bool at_outputs = action.other_stage() > action.stage;
  const LayerSpec& layer =
      at_outputs ? plan.LastLayer(action.stage) : plan.FirstLayer(action.stage);
  const Tuple& all = at_outputs ? layer.outputs : layer.inputs;
  const Tuple declared = action.carries_gradient() ? GradientMembers(all) : all;
  const Tuple& carried = plan.types[op.type];
  const auto alike = [](const TensorType& x, const TensorType& y) {
    return x.SameAs(y) && x.requires_grad == y.requires_grad;
  };
  if (std::ranges::equal(declared, carried, alike)) return;

  const int layer_index = plan.job.LayerIndexOf(layer.first_copy);
  const TupleEnd of_layer{
      declared,
      (action.carries_gradient() ? "the backward of layer " : "layer ") + Quoted(layer.name),
      action.is_send() ? "returns" : "takes",
      [&](int) { return LocateLayer(model_source, layer_index, layer.name); }};
  const TupleEnd of_message{carried, fmt::format("stage {}", action.stage),
                            action.is_send() ? "sends" : "receives",
                            [&](int) { return plan.Locate(rank, index); }};
  action.is_send() ? agreement.Check(of_layer, of_message) : agreement.Check(of_message, of_layer);
}

}  // namespace

void CheckMessageTypes(const PlanProgram& plan, const SourceMap& model_source,
                       AgreementRule& agreement) {
  // By stage and kind of message: the types already checked there, which is nearly always one.
  std::vector<std::set<uint32_t>> checked(size_t{4} * static_cast<int>(plan.plan.stages.size()));
  for (int rank = 0; rank < plan.rank_count(); ++rank) {
    const RankProgram& list = plan.rank(rank);
    for (int index = 0; index < std::ssize(list.ops); ++index) {
      const Op& op = list.ops[index];
      if (op.kind != Op::kSend && op.kind != Op::kRecv) continue;
      const size_t end = 4 * op.stage + 2 * op.direction + (op.kind == Op::kSend ? 1 : 0);
      if (checked[end].insert(op.type).second) {
        CheckEnd(plan, rank, index, model_source, agreement);
      }
    }
  }
}

}  // namespace ppc
