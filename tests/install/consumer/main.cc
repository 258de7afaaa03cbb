// Compiles, verifies and trains mean(w * x) in a world of one, and prints the loss and gradient.
#include <ATen/ops/full.h>

#include <iostream>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "ppc/compiler/compile.h"
#include "ppc/executor/executor.h"

constexpr const char* kModel = R"(
  data { name: "x" dtype: F32 shape: ["b"] }
  layers { name: "scale" reads: "x" outputs { dtype: F32 requires_grad: true } }
  cluster { nodes: 1 devices_per_node: 1 }
  batch { micro: 2 accumulation: 2 }
)";

int main() {
  const ppc::VerifiedPlan plan = *ppc::Verify(ppc::CompileOrThrow(ppc::ParseModel(kModel))).plan;
  const at::Tensor weight = at::full({}, 2.0).set_requires_grad(true);
  const auto forward = [&](const ppc::LayerCall& call) {
    return ppc::Tensors{call.data[0].mul(weight).mean()};
  };
  ppc::Executor executor(plan, {c10::make_intrusive<c10d::HashStore>(), 0, 1},
                         [&](int, auto&) { return ppc::Layer{forward, {{"weight", weight}}}; });
  const auto batch = ppc::CutBatch(plan.job(), ppc::Phase::kTrain, {{"x", at::full({4}, 3.0)}});
  const double loss = executor.TrainStep(batch).loss;
  std::cout << "loss " << loss << " gradient " << weight.grad().item<double>() << "\n";
}
