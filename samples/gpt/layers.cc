#include "layers.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <memory>

namespace gpt {
namespace {

constexpr int64_t kBytes = 256;
constexpr int64_t kHeadWidth = 32;

// Makes one layer's parameters, from a seed that does not depend on the partition.
class Builder {
 public:
  Builder(int index, at::Device device)
      : random_(at::make_generator<at::CPUGeneratorImpl>(index)), device_(device) {}

  at::Tensor Matrix(const std::string& name, int64_t rows, int64_t columns) {
    return Add(name, at::randn({rows, columns}, random_) * 0.02);
  }
  at::Tensor Gain(const std::string& name, int64_t width) { return Add(name, at::ones({width})); }

  // `shared` is this rank's one tensor for the tie. The executor makes the ranks' copies equal.
  at::Tensor TiedTable(at::Tensor& shared, int64_t width) {
    if (shared.defined()) {
      parameters_.push_back({"table", shared});
    } else {
      shared = Matrix("table", kBytes, width);
    }
    parameters_.back().tie = 0;
    return shared;
  }

  ppc::Layer Finish(std::function<at::Tensor(const ppc::LayerCall&)> forward) {
    return {
        [forward = std::move(forward)](const auto& call) { return ppc::Tensors{forward(call)}; },
        std::move(parameters_)};
  }

 private:
  at::Tensor Add(const std::string& name, const at::Tensor& values) {
    parameters_.push_back({name, values.to(device_).set_requires_grad(true)});
    return parameters_.back().tensor;
  }

  at::Generator random_;
  at::Device device_;
  std::vector<ppc::Parameter> parameters_;
};

at::Tensor Normalize(const at::Tensor& x, const at::Tensor& gain) {
  return at::layer_norm(x, gain.sizes(), gain);
}

at::Tensor Attend(const at::Tensor& qkv) {
  const auto parts = qkv.unflatten(2, {3, -1, kHeadWidth}).permute({2, 0, 3, 1, 4}).unbind();
  return at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, /*is_causal=*/true)
      .transpose(1, 2)
      .flatten(2);
}

ppc::Layer Embed(Builder make, at::Tensor& shared, int64_t context, int64_t width) {
  const at::Tensor table = make.TiedTable(shared, width);
  const at::Tensor positions = make.Matrix("positions", context, width);
  return make.Finish(
      [=](const auto& call) { return at::embedding(table, call.data[0]) + positions; });
}

ppc::Layer Block(Builder make, int64_t width) {
  const at::Tensor attention_gain = make.Gain("attention_gain", width);
  const at::Tensor qkv = make.Matrix("qkv", 3 * width, width);
  const at::Tensor mix = make.Matrix("mix", width, width);
  const at::Tensor mlp_gain = make.Gain("mlp_gain", width);
  const at::Tensor up = make.Matrix("up", 4 * width, width);
  const at::Tensor down = make.Matrix("down", width, 4 * width);
  return make.Finish([=](const ppc::LayerCall& call) {
    at::Tensor h = call.inputs[0];
    h = h + at::linear(Attend(at::linear(Normalize(h, attention_gain), qkv)), mix);
    return h + at::linear(at::gelu(at::linear(Normalize(h, mlp_gain), up)), down);
  });
}

ppc::Layer Head(Builder make, at::Tensor& shared, int64_t width) {
  const at::Tensor gain = make.Gain("gain", width);
  const at::Tensor table = make.TiedTable(shared, width);
  return make.Finish(
      [=](const auto& call) { return at::linear(Normalize(call.inputs[0], gain), table); });
}

ppc::Layer Loss(Builder make) {
  return make.Finish([](const ppc::LayerCall& call) {
    return at::cross_entropy_loss(call.inputs[0].flatten(0, 1), call.data[0].flatten());
  });
}

}  // namespace

ppc::LayerFactory Layers(const ppc::Job& job, at::Device device) {
  const std::vector<int64_t> shape = ppc::ShapeOf(job.layers.front().outputs.at(0), {{"b", 1}});
  return [context = shape.at(1), width = shape.at(2), device,
          table = std::make_shared<at::Tensor>()](int index, const ppc::LayerSpec& spec) {
    const Builder make(index, device);
    if (spec.name == "embed") return Embed(make, *table, context, width);
    if (spec.name == "block") return Block(make, width);
    if (spec.name == "head") return Head(make, *table, width);
    return spec.name == "loss" ? Loss(make) : ppc::Layer();
  };
}

}  // namespace gpt
