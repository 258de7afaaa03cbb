#include "small_model.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ppc/compiler/compile.h"
#include "ppc/executor/collectives.h"
#include "ppc/executor/split_backward.h"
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
  const auto call = [](const char* kind, const char* group, const char* pass, const char* tensor) {
    return fmt::format("collectives {{ kind: {} group: {} pass: {} tensor {{ {} }} }}", kind, group,
                       pass, tensor);
  };
  const auto in_both_passes = [&](const char* kind, const char* group, const char* tensor) {
    return call(kind, group, "FORWARD", tensor) + call(kind, group, "BACKWARD_INPUT", tensor);
  };
  const std::string sums =
      design.lists_calls
          ? in_both_passes("ALL_REDUCE", "TENSOR", R"(dtype: F32 shape: ["b", "s", "8"])")
          : "";
  const std::string exchange =
      in_both_passes("ALL_TO_ALL", "EXPERT", R"(dtype: F32 shape: ["99", "8"])");
  const std::string experts = call("ALL_TO_ALL", "EXPERT", "FORWARD", R"(dtype: I64 shape: "99")") +
                              exchange + exchange + "cost { expert_state {} }";
  return fmt::format(
      R"(symbols {{ name: "s" min: 1 max: 8 varies: BY_MICROBATCH }}
      data {{ name: "tokens" dtype: I64 shape: ["b", "s"] }}
      data {{ name: "labels" dtype: I64 shape: ["b", "s"] }}
      layers {{ name: "embed" reads: "tokens" {front_out} }}
      layers {{ name: "first" {front_in} {front_out} {sums} }}
      layers {{ name: "second" {front_in} {out} recompute: {recompute} {second} }}
      layers {{ name: "block" {in} {out} repeat: {repeat} recompute: {recompute} {sums} }}
      layers {{ name: "head" {in} outputs {logits} }}
      layers {{ name: "loss" reads: "labels" inputs {logits}
                outputs {{ dtype: F32 requires_grad: true }} }}
      {tie}
      cluster {{ nodes: 1 devices_per_node: {world} pipeline: {pp} tensor: {tp} context: {cp}
                 expert: {ep} zero: {zero} shard: {shard} memory_bytes: {memory} }}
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
      fmt::arg("sums", sums), fmt::arg("second", design.ep > 1 ? experts : sums),
      fmt::arg("ep", design.ep), fmt::arg("zero", design.zero), fmt::arg("shard", design.shard),
      fmt::arg("memory", design.has_room ? 1 << 30 : 0), fmt::arg("cp", design.cp),
      fmt::arg("micro", design.micro), fmt::arg("accumulation", design.accumulation),
      fmt::arg("eval_micro", design.eval_micro), fmt::arg("train_set", design.train_set),
      fmt::arg("eval_set", design.eval_set), fmt::arg("schedule", design.schedule),
      fmt::arg("more", design.more));
}

at::Tensor Summed(const at::Tensor& x, Communicator* group) {
  at::Tensor sum = x.clone(at::MemoryFormat::Contiguous);
  if (group != nullptr) group->AllReduce(sum, Reduction::kSum)->Wait();
  return sum;
}

// Sums over one group on the way forward and over another on the way back; either may be null.
template <bool kSplittable>
struct SumOver : torch::autograd::Function<SumOver<kSplittable>> {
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

at::Tensor Splittable(const at::Tensor& result) {
  if (result.grad_fn()) DeclareSplittable(result.grad_fn()->name(), /*communicates=*/true);
  return result;
}

// Deals out rows, and tells how many came from each member.
struct Exchange : torch::autograd::Function<Exchange> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows, Communicator* group,
                            std::vector<int64_t>* counts) {
    ExchangedRows arrived = ExchangeRows(*group, rows, *counts);
    context->saved_data["group"] = reinterpret_cast<int64_t>(group);
    context->saved_data["counts"] = *counts = arrived.counts;
    return arrived.rows;
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the context holds no pointers
    auto* group = reinterpret_cast<Communicator*>(context->saved_data["group"].toInt());
    return {ExchangeRows(*group, gradients[0], context->saved_data["counts"].toIntVector()).rows,
            {},
            {}};
  }
};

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
  if (whole.defined() && name == "experts") return whole.chunk(ep_)[ep_rank_];
  if (!whole.defined() || (name != "up" && name != "down")) return whole;
  return whole.chunk(tp_, name == "up" ? 0 : 1)[tp_rank_];
}

Parameter SmallModel::NewParameter(int index, const std::string& name,
                                   at::IntArrayRef shape) const {
  const at::Tensor whole = Random(shape, 1000 * index + name[0]) * 0.3;
  const at::Tensor part = Shard(name, whole).to(device_, ScalarTypeOf(design_.dtype)).clone();
  part.set_requires_grad(!design_.frozen_front || index > 1);
  return {name, part, std::nullopt, name != "experts" && part.numel() < whole.numel(),
          name == "experts"};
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
  const auto sum = [splits = design_.lists_calls](const at::Tensor& x, auto... groups) {
    return splits ? Splittable(SumOver<true>::apply(x, groups...))
                  : SumOver<false>::apply(x, groups...);
  };
  const auto forward = [=](const LayerCall& call) -> Tensors {
    const at::Tensor& h = call.inputs[0];
    at::Tensor x = h + call.inputs[2].unsqueeze(-1).to(h.dtype()) * 0.05;
    if (up.sharded) x = sum(x, kNoGroup, &call.tensor_group);
    x = at::linear(at::linear(x, up.tensor).tanh(), down.tensor);
    if (up.sharded) x = sum(x, &call.tensor_group, kNoGroup);
    return {h + (x + bias.tensor) * call.inputs[1].unsqueeze(-1), call.inputs[1], call.inputs[2]};
  };
  return {forward, {up, down, bias}};
}

// A token's id chooses its expert, and none chooses the last.
Layer SmallModel::Experts(int index) const {
  const Parameter weights = NewParameter(index, "experts", {kExperts, kWidth, kWidth});
  const Parameter gain = NewParameter(index, "gain", {});
  const auto forward = [=, ep = ep_](const LayerCall& call) -> Tensors {
    const auto compute = [&](const at::Tensor& rows, const at::Tensor& experts) {
      return at::bmm(rows.unsqueeze(1), weights.tensor.index_select(0, experts)).squeeze(1);
    };
    const at::Tensor& h = call.inputs[0];
    const at::Tensor chosen = call.inputs[2].flatten().to(at::kLong) % (kExperts - 1);
    at::Tensor x = h.flatten(0, 1);
    if (ep == 1) {
      x = compute(x, chosen);
    } else {
      Communicator& group = call.group(Group::kExpert);
      const at::Tensor order = chosen.argsort();
      const at::Tensor owners = chosen.floor_divide(kExperts / ep);
      std::vector<int64_t> counts(ep);
      for (int i = 0; i < ep; ++i) counts[i] = owners.eq(i).sum().item<int64_t>();
      const at::Tensor local =
          ExchangeRows(group, chosen.index_select(0, order), counts).rows % (kExperts / ep);
      x = Splittable(Exchange::apply(x.index_select(0, order), &group, &counts));
      x = Exchange::apply(compute(x, local), &group, &counts).index_select(0, order.argsort());
    }
    return {h + gain.tensor * x.view_as(h).tanh(), call.inputs[1], call.inputs[2]};
  };
  return {forward, {weights, gain}};
}

Layer SmallModel::Make(int index) {
  Layer layer;
  if (index == 0) {
    layer.parameters = {Table(index)};
    layer.forward = [table = layer.parameters[0].tensor](const LayerCall& call) -> Tensors {
      const at::Tensor& tokens = call.data[0];
      return {at::embedding(table, tokens), tokens.ne(0), tokens.to(at::kInt)};
    };
  } else if (index == 2 && design_.ep > 1) {
    layer = Experts(index);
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

at::Tensor Opaque(const at::Tensor& x) { return SumOver<false>::apply(x, kNoGroup, kNoGroup); }

}  // namespace ppc::test
