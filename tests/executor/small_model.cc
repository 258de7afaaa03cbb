#include "small_model.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ppc/compiler/compile.h"
#include "precompiled.h"

namespace ppc::test {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

std::string ModelText(const Design& design) {
  const std::string dtype = v1::DType_Name(static_cast<v1::DType>(design.dtype));
  const auto tuple = [&](const char* side, bool gradient) {
    return fmt::format(R"({0} {{ name: "h" dtype: {1} shape: ["b", "s", "{2}"] requires_grad: {3} }}
                          {0} {{ name: "mask" dtype: BOOL shape: ["b", "s"] }}
                          {0} {{ name: "ids" dtype: I32 shape: ["b", "s"] }})",
                       side, dtype, kWidth, gradient);
  };
  const bool front = !design.frozen_front;
  return fmt::format(
      R"(symbols {{ name: "s" min: 1 max: 8 varies: BY_MICROBATCH }}
      data {{ name: "tokens" dtype: I64 shape: ["b", "s"] }}
      data {{ name: "labels" dtype: I64 shape: ["b", "s"] }}
      layers {{ name: "embed" reads: "tokens" {front_out} }}
      layers {{ name: "first" {front_in} {front_out} }}
      layers {{ name: "second" {front_in} {out} recompute: {recompute} }}
      layers {{ name: "block" {in} {out} repeat: {repeat} recompute: {recompute} }}
      layers {{ name: "head" {in} outputs {logits} }}
      layers {{ name: "loss" reads: "labels" inputs {logits}
                outputs {{ dtype: F32 requires_grad: true }} }}
      {tie}
      cluster {{ nodes: 1 devices_per_node: {world} pipeline: {pp} tensor: {tp} context: {cp} }}
      batch {{ micro: {micro} accumulation: {accumulation} eval_micro: {eval_micro} }}
      train_set {{ {train_set} }} eval_set {{ {eval_set} }}
      schedule {{ kind: {schedule} }}
      {more})",
      fmt::arg("front_in", tuple("inputs", front)), fmt::arg("front_out", tuple("outputs", front)),
      fmt::arg("in", tuple("inputs", true)), fmt::arg("out", tuple("outputs", true)),
      fmt::arg("repeat", kLayerCount - 5), fmt::arg("recompute", design.recompute),
      fmt::arg("logits",
               fmt::format(R"({{ dtype: {} shape: ["b", "s", "{}"] requires_grad: true }})", dtype,
                           kVocabulary)),
      fmt::arg("tie", design.tied ? fmt::format(R"(ties {{ layers: ["embed", "head"]
                                      parameter {{ dtype: {} shape: ["{}", "{}"] }} }})",
                                                dtype, kVocabulary, kWidth)
                                  : ""),
      fmt::arg("world", design.world()), fmt::arg("pp", design.pp), fmt::arg("tp", design.tp),
      fmt::arg("cp", design.cp), fmt::arg("micro", design.micro),
      fmt::arg("accumulation", design.accumulation), fmt::arg("eval_micro", design.eval_micro),
      fmt::arg("train_set", design.train_set), fmt::arg("eval_set", design.eval_set),
      fmt::arg("schedule", design.schedule), fmt::arg("more", design.more));
}

at::Tensor Summed(const at::Tensor& x, Communicator* group) {
  at::Tensor sum = x.clone(at::MemoryFormat::Contiguous);
  if (group != nullptr) group->AllReduce(sum, Reduction::kSum)->Wait();
  return sum;
}

// Sums over one group on the way forward and over another on the way back; either may be null.
struct SumOver : torch::autograd::Function<SumOver> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, Communicator* forward,
                            Communicator* backward) {
    context->saved_data["group"] = reinterpret_cast<int64_t>(backward);
    return Summed(x, forward);
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the context holds no pointers
    auto* group = reinterpret_cast<Communicator*>(context->saved_data["group"].toInt());
    return {Summed(gradients[0], group), {}, {}};
  }
};

Communicator* const kNoGroup = nullptr;

VerifiedPlan Verified(PlanFile file) {
  Verdict verdict = Verify(std::move(file));
  if (!verdict.plan) throw Error(verdict.diagnostics);
  return *verdict.plan;
}

}  // namespace

VerifiedPlan PlanFor(const Design& design) {
  ModelFile model = ParseModel(ModelText(design));
  if (design.edit_model) design.edit_model(model.model);
  PlanFile file = CompileOrThrow(model);
  if (design.edit_plan) design.edit_plan(*file.plan);
  return Verified(std::move(file));
}

VerifiedPlan PlanForText(const std::string& model) {
  return Verified(CompileOrThrow(ParseModel(model)));
}

at::Tensor Random(at::IntArrayRef shape, uint64_t seed) {
  return at::randn(shape, at::make_generator<at::CPUGeneratorImpl>(seed));
}

at::Tensor SmallModel::Shard(const std::string& name, const at::Tensor& whole) const {
  if (!whole.defined() || (name != "up" && name != "down")) return whole;
  return whole.chunk(tp_, name == "up" ? 0 : 1)[tp_rank_];
}

Parameter SmallModel::NewParameter(int index, const std::string& name,
                                   at::IntArrayRef shape) const {
  const at::Tensor whole = Random(shape, 1000 * index + name[0]) * 0.3;
  const at::Tensor part = Shard(name, whole).to(device_, ScalarTypeOf(design_.dtype)).clone();
  part.set_requires_grad(!design_.frozen_front || index > 1);
  return {name, part, std::nullopt, part.numel() < whole.numel()};
}

// Tied copies on different ranks start out different, as they do in a careless trainer.
Parameter SmallModel::Table(int index) {
  Parameter table = NewParameter(index, "table", {kVocabulary, kWidth});
  if (!design_.tied) return table;
  if (!tied_table_.defined()) tied_table_ = table.tensor;
  return {"table", tied_table_, 0};
}

Layer SmallModel::Block(int index) const {
  const Parameter up = NewParameter(index, "up", {2 * kWidth, kWidth});
  const Parameter down = NewParameter(index, "down", {kWidth, 2 * kWidth});
  const Parameter bias = NewParameter(index, "bias", {kWidth});
  const auto forward = [=](const LayerCall& call) -> Tensors {
    const at::Tensor& h = call.inputs[0];
    at::Tensor x = h + call.inputs[2].unsqueeze(-1).to(h.dtype()) * 0.05;
    if (up.sharded) x = SumOver::apply(x, kNoGroup, &call.tensor_group);
    x = at::linear(at::linear(x, up.tensor).tanh(), down.tensor);
    if (up.sharded) x = SumOver::apply(x, &call.tensor_group, kNoGroup);
    return {h + (x + bias.tensor) * call.inputs[1].unsqueeze(-1), call.inputs[1], call.inputs[2]};
  };
  return {forward, {up, down, bias}};
}

Layer SmallModel::Make(int index) {
  Layer layer;
  if (index == 0) {
    layer.parameters = {Table(index)};
    layer.forward = [table = layer.parameters[0].tensor](const LayerCall& call) -> Tensors {
      const at::Tensor& tokens = call.data[0];
      return {at::embedding(table, tokens), tokens.ne(0), tokens.to(at::kInt)};
    };
  } else if (index < kHead) {
    layer = Block(index);
  } else if (index == kHead) {
    layer.parameters = {Table(index)};
    layer.forward = [table = layer.parameters[0].tensor](const LayerCall& call) -> Tensors {
      return {at::linear(call.inputs[0], table)};
    };
  } else {
    layer.forward = [](const LayerCall& call) -> Tensors {
      return {at::cross_entropy_loss(call.inputs[0].flatten(0, 1).to(at::kFloat),
                                     call.data[0].flatten())};
    };
  }
  if (design_.edit_layer) design_.edit_layer(index, layer, device_);
  return layer;
}

void Then(Layer& layer, std::function<void(const LayerCall&, Tensors& outputs)> after) {
  layer.forward = [before = layer.forward, after = std::move(after)](const LayerCall& call) {
    Tensors outputs = before(call);
    after(call, outputs);
    return outputs;
  };
}

at::Tensor Opaque(const at::Tensor& x) { return SumOver::apply(x, kNoGroup, kNoGroup); }

}  // namespace ppc::test
