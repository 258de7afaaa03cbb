#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include "ppc/executor/split_backward.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/conv1d.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/randn_like.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <functional>
#include <stdexcept>

// LibTorch has a macro of this name too.
#undef CHECK
#include <doctest/doctest.h>

namespace ppc {
namespace {

using Tensors = std::vector<at::Tensor>;
using Forward = std::function<Tensors(const Tensors& inputs, const Tensors& weights)>;

at::Tensor Leaf(at::IntArrayRef shape) { return at::randn(shape, at::kDouble).requires_grad_(); }

Tensors FreshCopies(const Tensors& tensors) {
  Tensors copies;
  for (const at::Tensor& tensor : tensors) {
    copies.push_back(tensor.detach().clone().requires_grad_(tensor.requires_grad()));
  }
  return copies;
}

bool Same(const at::Tensor& actual, const at::Tensor& expected) {
  if (!actual.defined() || !expected.defined()) return actual.defined() == expected.defined();
  return actual.sizes() == expected.sizes() && actual.allclose(expected, 1e-10, 1e-12);
}

// Runs LibTorch's own backward pass, and returns the output gradients that it made up.
Tensors RunReference(const Tensors& outputs) {
  Tensors gradients;
  for (const at::Tensor& output : outputs) {
    gradients.push_back(output.requires_grad() ? at::randn_like(output) : at::Tensor());
    if (output.requires_grad()) output.backward(gradients.back(), /*retain_graph=*/true);
  }
  return gradients;
}

void CheckMatchesWhole(const Forward& forward, const Tensors& inputs, const Tensors& weights) {
  const Tensors reference_inputs = FreshCopies(inputs);
  const Tensors reference_weights = FreshCopies(weights);
  const Tensors gradients = RunReference(forward(reference_inputs, reference_weights));

  InputBackward split = BackwardInput(forward(inputs, weights), gradients, inputs);
  CHECK(split.opaque_node.empty());
  for (size_t i = 0; i < inputs.size(); ++i) {
    CHECK_MESSAGE(Same(split.input_gradients[i], reference_inputs[i].grad()), "input ", i);
  }
  for (const at::Tensor& weight : weights) CHECK_FALSE(weight.grad().defined());

  split.weights.Accumulate();
  CHECK(split.weights.empty());
  for (size_t i = 0; i < weights.size(); ++i) {
    CHECK_MESSAGE(Same(weights[i].grad(), reference_weights[i].grad()), "weight ", i);
  }
  for (const at::Tensor& input : inputs) CHECK_FALSE(input.grad().defined());
}

InputBackward FirstHalf(const at::Tensor& output, const Tensors& inputs) {
  return BackwardInput({output}, {at::ones_like(output)}, inputs);
}

// Tells whether a tensor's memory has been freed.
class Watch {
 public:
  at::Tensor operator()(const at::Tensor& tensor) {
    storage_ = tensor.storage().getWeakStorageImpl();
    return tensor;
  }
  bool freed() const { return storage_.value().expired(); }

 private:
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage_;
};

TEST_CASE("a perceptron with a normalisation and a residual") {
  CheckMatchesWhole(
      [](const Tensors& x, const Tensors& w) -> Tensors {
        const at::Tensor hidden = at::linear(at::layer_norm(x[0], {4}, w[0], w[1]), w[2], w[3]);
        return {x[0] + at::linear(hidden.tanh(), w[4])};
      },
      {Leaf({2, 3, 4})}, {Leaf({4}), Leaf({4}), Leaf({8, 4}), Leaf({8}), Leaf({4, 8})});
}

TEST_CASE("a weight used twice") {
  const Tensors x = {Leaf({3, 4})};
  const Tensors w = {Leaf({4, 4})};
  SUBCASE("by products in a row") {
    CheckMatchesWhole([](auto& x, auto& w) -> Tensors { return {x[0].mm(w[0]).mm(w[0])}; }, x, w);
  }
  SUBCASE("through one shared view") {
    CheckMatchesWhole(
        [](auto& x, auto& w) -> Tensors {
          const at::Tensor view = w[0].t();
          return {x[0].mm(view).sin().mm(view)};
        },
        x, w);
  }
  SUBCASE("by a product and by a node that is not deferred") {
    CheckMatchesWhole([](auto& x, auto& w) -> Tensors { return {x[0].mm(w[0]) * w[0][1]}; }, x, w);
  }
  SUBCASE("where one use is derived from the other") {
    CheckMatchesWhole(
        [](auto& x, auto& w) -> Tensors {
          const at::Tensor once = w[0].tanh();
          return {x[0].mm(once).mm(once.mm(once))};
        },
        x, w);
  }
}

TEST_CASE("each kind of product, with the weight on either side") {
  CheckMatchesWhole(
      [](const Tensors& x, const Tensors& w) -> Tensors {
        const at::Tensor matrix = x[0][0];
        const at::Tensor& bias = w[1];
        return {matrix.mm(w[0][0]),
                w[0][0].mm(matrix),
                bias.addmm(matrix, w[0][1], 0.5, 2),
                bias.addmm(w[0][1], matrix),
                bias.addmm(matrix, matrix),
                matrix.addmm(w[0][0], w[0][1]),
                x[0].bmm(w[0]),
                w[0].bmm(x[0]),
                bias.baddbmm(x[0], w[0]),
                bias.baddbmm(w[0], x[0]),
                at::conv1d(x[0], w[0], bias.slice(0, 0, 2))};
      },
      {Leaf({2, 4, 4})}, {Leaf({2, 4, 4}), Leaf({4})});
}

TEST_CASE("nodes with several outputs, on both sides of the cut") {
  CheckMatchesWhole(
      [](const Tensors& x, const Tensors& w) -> Tensors {
        const Tensors weights = w[0].chunk(3);  // The last is never used.
        const Tensors parts = x[0].mm(weights[0]).chunk(2);
        return {parts[1].mm(weights[1]), std::get<0>(parts[0].max(1))};
      },
      {Leaf({6, 4})}, {Leaf({12, 4})});
}

TEST_CASE("in-place operations on views") {
  CheckMatchesWhole(
      [](const Tensors& x, const Tensors& w) -> Tensors {
        at::Tensor hidden = x[0].mm(w[0]);
        hidden[0].mul_(w[1]);
        hidden.slice(0, 1).addmm_(x[0].slice(0, 1), w[0]);
        at::Tensor from_weights = w[0] * 2;
        from_weights[2].add_(x[0][0]);
        return {hidden, from_weights};
      },
      {Leaf({3, 4})}, {Leaf({4, 4}), Leaf({4})});
}

TEST_CASE("outputs that are inputs, weights, constants or each other") {
  CheckMatchesWhole(
      [](const Tensors& x, const Tensors& w) -> Tensors {
        const at::Tensor y = x[0].mm(w[0]);
        return {y, y, y.exp(), x[0], x[1], x[3], w[0], w[1].exp(), y.detach()};
      },
      {Leaf({3, 4}), Leaf({2}), Leaf({5}), at::randn({3}).gt(0)},
      {Leaf({4, 4}), Leaf({2}), Leaf({1})});
}

TEST_CASE("a stage with nothing to train leaves no second half") {
  const at::Tensor x = Leaf({3, 4});
  const InputBackward split = FirstHalf(x.mm(Leaf({4, 4}).detach()), {x});
  CHECK(split.input_gradients[0].defined());
  CHECK(split.weights.empty());
}

TEST_CASE("a first stage, with a tied embedding") {
  CheckMatchesWhole(
      [](const Tensors& x, const Tensors& w) -> Tensors {
        return {at::linear(at::embedding(w[0], x[0]).mm(w[1]).mm(w[1]).tanh(), w[0])};
      },
      {at::randn({5}).gt(0).to(at::kLong)}, {Leaf({2, 4}), Leaf({4, 4})});
}

TEST_CASE("an output without a gradient is left out") {
  const at::Tensor x = Leaf({3, 4});
  const Tensors w = {Leaf({4, 4}), Leaf({4, 4})};
  InputBackward split = BackwardInput({x.mm(w[0]), x.mm(w[1])}, {{}, at::ones_like(x)}, {x});
  split.weights.Accumulate();
  CHECK(Same(split.input_gradients[0], at::ones_like(x).mm(w[1].t())));
  CHECK_FALSE(w[0].grad().defined());
  CHECK(w[1].grad().defined());
}

TEST_CASE("a very deep graph") {
  CheckMatchesWhole(
      [](const Tensors& x, const Tensors& w) -> Tensors {
        at::Tensor y = x[0].mm(w[0]);
        for (int i = 0; i < 30'000; ++i) y = y.neg();
        return {y};
      },
      {Leaf({1, 1})}, {Leaf({1, 1})});
}

TEST_CASE("every tensor hook fires once, and what it returns counts") {
  int calls = 0;
  CheckMatchesWhole(
      [&](const Tensors& x, const Tensors& w) -> Tensors {
        calls = 0;
        const auto hooked = [&](const at::Tensor& tensor) {
          tensor.register_hook([&](const at::Tensor& gradient) { return ++calls, gradient.sin(); });
          return tensor;
        };
        const at::Tensor view = hooked(hooked(w[0]).t());
        const at::Tensor product = hooked(hooked(x[0]).mm(view));
        return {hooked(product * hooked(w[1])).mm(view)};
      },
      {Leaf({3, 4})}, {Leaf({4, 4}), Leaf({4})});
  CHECK(calls == 6);
}

TEST_CASE("second halves can run in any order") {
  const at::Tensor w = Leaf({4, 4});
  const at::Tensor shared = w.t();
  const Tensors x = {Leaf({3, 4}), Leaf({3, 4}), Leaf({3, 4})};
  std::vector<InputBackward> halves;
  for (const at::Tensor& input : x) halves.push_back(FirstHalf(input.mm(shared), {input}));
  for (const int index : {2, 0, 1}) halves[index].weights.Accumulate();
  CHECK(Same(w.grad(), (x[0] + x[1] + x[2]).sum(0).expand({4, 4})));
}

void CheckRelease(bool first_stage) {
  const Tensors w = {Leaf({4}), Leaf({4, 4}), Leaf({4, 4})};
  Watch input, factor, before_sine, weight_copy;
  PendingWeightGradients pending;
  {
    const at::Tensor x = input(Leaf({3, 4}).requires_grad_(!first_stage));
    const at::Tensor hidden = before_sine((x * w[0]).mm(w[1]));
    pending = FirstHalf(factor(hidden.sin()).mm(weight_copy(w[2].clone())), {x}).weights;
  }
  CHECK(before_sine.freed());
  CHECK(weight_copy.freed());
  CHECK(input.freed() == !first_stage);  // There, all before the first product is late.
  CHECK_FALSE(factor.freed());
  SUBCASE("and running the second frees the rest") { pending.Accumulate(); }
  SUBCASE("and so does dropping it") { pending = {}; }
  CHECK(factor.freed());
  CHECK(input.freed());
}

TEST_CASE("the first half frees all that the second does not read") { CheckRelease(false); }

TEST_CASE("a first stage frees it too") { CheckRelease(true); }

class Doubled : public torch::autograd::Function<Doubled> {
 public:
  static at::Tensor forward(torch::autograd::AutogradContext*, const at::Tensor& x) {
    return x * 2;
  }
  static Tensors backward(torch::autograd::AutogradContext*, const Tensors& gradients) {
    return {gradients[0] * 2};
  }
};

TEST_CASE("an opaque node is named, and the first half does everything") {
  const at::Tensor x = Leaf({3, 4});
  const at::Tensor w = Leaf({4, 4});
  const InputBackward split = FirstHalf(Doubled::apply(x.mm(w)), {x});
  CHECK(split.opaque_node.find("Doubled") != std::string::npos);
  CHECK(split.weights.empty());
  CHECK(Same(split.input_gradients[0], 2 * at::ones_like(x).mm(w.t())));
  CHECK(Same(w.grad(), 2 * x.t().mm(at::ones_like(x))));
}

TEST_CASE("the whole pass returns the input gradients, and leaves the inputs as they were") {
  const Tensors x = {Leaf({3, 4}), Leaf({2}), Leaf({2})};
  const at::Tensor w = Leaf({4, 4});
  const at::Tensor later_use = x[0].sum();
  const Tensors gradients = BackwardWhole({x[0].mm(w), x[1]}, {at::ones_like(x[0]), x[2]}, x);
  CHECK(Same(gradients[0], at::ones_like(x[0]).mm(w.t())));
  CHECK(Same(gradients[1], x[2]));
  CHECK_FALSE(gradients[2].defined());
  CHECK(Same(w.grad(), x[0].t().mm(at::ones_like(x[0]))));
  later_use.backward();
  CHECK(Same(x[0].grad(), at::ones_like(x[0])));
}

TEST_CASE("bad calls are refused") {
  const at::Tensor x = Leaf({3, 4});
  const at::Tensor y = x.mm(Leaf({4, 4})).neg();
  using doctest::Contains;
  CHECK_THROWS_WITH(BackwardInput({y}, {}, {x}), Contains("1 outputs but 0 gradients"));
  CHECK_THROWS_WITH(BackwardInput({y}, {Leaf({2, 3, 4})}, {x}), Contains("shape [2, 3, 4]"));
  CHECK_THROWS_WITH(FirstHalf(y, {x, x.exp()}), Contains("input 1 of the stage is the result of"));
  FirstHalf(y, {x});
  CHECK_THROWS_WITH(y.sum().backward(), Contains("used up by a split backward pass"));
}

TEST_CASE("an error in the first half reaches the caller") {
  const at::Tensor x = Leaf({3, 4});
  const at::Tensor hidden = x.mm(Leaf({4, 4}));
  hidden.register_hook([](const at::Tensor&) { throw std::runtime_error("from a hook"); });
  CHECK_THROWS_WITH(FirstHalf(hidden.mm(Leaf({4, 4})), {x}), doctest::Contains("from a hook"));
}

}  // namespace
}  // namespace ppc
