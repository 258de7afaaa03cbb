#include "stand_in.h"

#include <ATen/ops/full.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "collective_check.h"
#include "pattern.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// One run of one layer.
struct Visit {
  const LayerSpec* spec = nullptr;
  int index = 0;
  bool is_loss = false;
  const Sizes* sizes = nullptr;
  int rank = 0;
  const LayerGroups* groups = nullptr;
  at::Device device = at::kCPU;
  Phase phase = Phase::kTrain;
  int64_t step = 0;
  int microbatch = 0;
  Symbols symbols;
  std::vector<Parameter> parameters;

  // What crosses the boundary before the layer (side 0) or after it (side 1).
  at::Tensor Member(int side, size_t member, bool gradient) const {
    const TensorType& type = (side == 0 ? spec->inputs : spec->outputs)[member];
    const int64_t lane =
        rank % (sizes->world() / sizes->pp);  // tells this pipeline from those beside it
    return Pattern(ShapeOf(type, symbols), at::dtype(ScalarTypeOf(type.dtype)).device(device),
                   {lane, static_cast<int64_t>(phase), step, microbatch, index + side,
                    static_cast<int64_t>(member), gradient ? 1 : 0});
  }

  void Check(const at::Tensor& actual, int side, size_t member) const {
    CheckArrival(fmt::format("{} {} of layer {}, in microbatch {},",
                             side == 0 ? "input" : "the gradient of output", member,
                             Quoted(spec->name), microbatch),
                 actual, Member(side, member, /*gradient=*/side == 1));
  }

  void Communicate(Pass pass) const {
    const Lookup values = [&](const std::string& name, std::optional<int64_t>) {
      return symbols.contains(name) ? symbols.at(name) : sizes->PositionValue(name, rank);
    };
    for (const CollectiveSpec& each : spec->collectives) {
      if (each.pass != pass || !each.RunsIn(phase) || Evaluate(each.when, values) == 0) continue;
      const std::vector<int> members = sizes->RanksAlong(AxesOf(each.group), rank);
      std::vector<int64_t> shape;
      for (const Expr& size : each.tensor ? each.tensor->shape : std::vector<Expr>())
        shape.push_back(*Evaluate(size, values));
      const CollectiveCall call{index, each, members,
                                each.root ? Evaluate(*each.root, values) : std::nullopt, shape};
      CollectiveCheck(call, step * sizes->accumulation + microbatch, device)
          .RunInLayer(*groups->at(each.group), rank,
                      fmt::format("the result of {} of layer {}, in microbatch {},", each.Title(),
                                  Quoted(spec->name), microbatch));
    }
  }

  Tensors Outputs() const {
    if (is_loss) {
      const at::ScalarType dtype = ScalarTypeOf(spec->outputs[0].dtype);
      return {at::full({}, StandIns::kLoss, at::dtype(dtype).device(device))};
    }
    Tensors outputs;
    for (size_t i = 0; i < spec->outputs.size(); ++i) outputs.push_back(Member(1, i, false));
    return outputs;
  }
};

struct SavedVisit : torch::CustomClassHolder {
  explicit SavedVisit(Visit saved) : visit(std::move(saved)) {}
  Visit visit;
};

// Takes the layer's inputs and then its parameters. Each step adds 1 to each parameter's gradient.
struct PatternFunction : torch::autograd::Function<PatternFunction> {
  static variable_list forward(AutogradContext* context, at::TensorList /*operands*/,
                               const Visit* visit) {
    context->saved_data["visit"] =
        c10::IValue::make_capsule(c10::make_intrusive<SavedVisit>(*visit));
    Tensors outputs = visit->Outputs();
    Tensors plain;
    for (size_t i = 0; i < outputs.size() && !visit->is_loss; ++i) {
      if (!visit->spec->outputs[i].requires_grad) plain.push_back(outputs[i]);
    }
    context->mark_non_differentiable(plain);
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& arrived) {
    const auto& visit =
        static_cast<const SavedVisit&>(*context->saved_data["visit"].toCapsule()).visit;
    for (size_t i = 0; i < arrived.size() && !visit.is_loss; ++i) {
      if (visit.spec->outputs[i].requires_grad) visit.Check(arrived[i], 1, i);
    }
    visit.Communicate(Pass::kBackwardInput);
    visit.Communicate(Pass::kBackwardWeight);
    variable_list gradients;
    for (size_t i = 0; i < visit.spec->inputs.size(); ++i) {
      gradients.push_back(visit.spec->inputs[i].requires_grad ? visit.Member(0, i, true)
                                                              : at::Tensor());
    }
    for (const Parameter& parameter : visit.parameters) {
      const bool adds = visit.microbatch == 0 && parameter.tensor.requires_grad();
      gradients.push_back(adds ? at::ones_like(parameter.tensor) : at::Tensor());
    }
    gradients.emplace_back();  // for `visit`
    return gradients;
  }
};

}  // namespace

StandIns::StandIns(const Job& job, int rank, at::Device device)
    : job_(job), rank_(rank), device_(device) {
  for (int index = 0; index + 1 < job.copy_count(); ++index) {
    if (GradientMembers(job.LayerOf(index).outputs).empty()) first_trained_ = index + 1;
  }
}

Parameter StandIns::NewParameter(int index, std::optional<int> tie) {
  const auto same_tie = [&](const auto& entry) { return tie && entry.first.tie == tie; };
  const auto known = std::ranges::find_if(expected_gradients_, same_tie);
  if (known != expected_gradients_.end()) return known->first;
  const TensorType type = tie ? job_.ties[*tie].parameter : TensorType();
  const at::Tensor tensor =
      at::zeros(ShapeOf(type, {}), at::dtype(ScalarTypeOf(type.dtype)).device(device_));
  tensor.set_requires_grad(IsFloating(type.dtype));
  int64_t users = 0;
  for (int other = first_trained_; other < job_.copy_count() && tensor.requires_grad(); ++other) {
    users += (tie ? job_.Holds(job_.ties[*tie], other, 1) : other == index) ? 1 : 0;
  }
  const std::string name = tie ? fmt::format("tie {}", *tie) : fmt::format("layer {}", index);
  return expected_gradients_
      .emplace_back(Parameter{name, tensor, tie}, users * job_.sizes.dp * job_.sizes.cp)
      .first;
}

Layer StandIns::Make(int index) {
  std::vector<Parameter> parameters{NewParameter(index, std::nullopt)};
  for (int tie = 0; tie < std::ssize(job_.ties); ++tie) {
    if (job_.Holds(job_.ties[tie], index, 1)) parameters.push_back(NewParameter(index, tie));
  }
  const auto forward = [this, index, parameters](const LayerCall& call) {
    const Visit visit{.spec = &job_.LayerOf(index),
                      .index = index,
                      .is_loss = index + 1 == job_.copy_count(),
                      .sizes = &job_.sizes,
                      .rank = rank_,
                      .groups = call.groups,
                      .device = device_,
                      .phase = call.phase,
                      .step = call.step,
                      .microbatch = call.microbatch,
                      .symbols = call.symbols,
                      .parameters = parameters};
    for (size_t i = 0; i < call.inputs.size(); ++i) visit.Check(call.inputs[i], 0, i);
    visit.Communicate(Pass::kForward);
    if (index < first_trained_) return visit.Outputs();
    Tensors operands = call.inputs;
    for (const Parameter& parameter : parameters) operands.push_back(parameter.tensor);
    return PatternFunction::apply(at::TensorList(operands), &visit);
  };
  return {forward, parameters};
}

void StandIns::CheckGradients(const Tensors& updated) const {
  for (size_t i = 0; i < updated.size(); ++i) {
    const auto& [parameter, sum] = expected_gradients_[i];
    if (sum == 0) continue;
    CheckArrival("the summed gradient of " + parameter.name, updated[i].grad(),
                 at::full_like(updated[i], sum), /*is_sum=*/true);
    updated[i].mutable_grad().reset();
  }
}

}  // namespace ppc
