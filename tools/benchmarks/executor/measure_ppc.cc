// The executor's side of benchmark.py: runs one case in turns. Each rank takes a turn for each byte
// that it reads, and prints a line of JSON after it.
#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mse_loss.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <malloc.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <cmath>
#include <cstdio>

#include "ppc/compiler/compile.h"
#include "ppc/executor/executor.h"

namespace ppc {
namespace {

struct Case {
  std::string schedule = "ONE_F_ONE_B";
  int ranks = 2;
  std::vector<int> blocks{2, 2};  // in each stage
  int width = 16;
  int rows = 4;
  int microbatches = 32;
  int steps = 20;  // in a turn
  bool eval = false;
  bool gloo_only = false;
  std::string trace;
};

VerifiedPlan PlanFor(const Case& test) {
  const std::string type = fmt::format(R"(dtype: F32 shape: ["b", "{}"])", test.width);
  std::vector<int> layers = test.blocks;
  ++layers.back();  // the loss
  Verdict verdict = Verify(CompileOrThrow(ParseModel(fmt::format(
      R"(data {{ name: "x" {0} }} data {{ name: "y" {0} }}
         layers {{ name: "first" reads: "x" outputs {1} }}
         layers {{ name: "block" repeat: {2} inputs {1} outputs {1} }}
         layers {{ name: "loss" reads: "y" inputs {1} outputs {{ dtype: F32 requires_grad: true }}
                   cost {{ forward_us: 1 }} }}
         cluster {{ nodes: 1 devices_per_node: {3} pipeline: {3} }}
         partition {{ layers_per_stage: [{4}] }} schedule {{ kind: {5} }}
         batch {{ micro: {6} accumulation: {7} }} eval_set {{}})",
      type, fmt::format("{{ {} requires_grad: true }}", type),
      std::reduce(test.blocks.begin(), test.blocks.end()) - 1, test.ranks, fmt::join(layers, ", "),
      test.schedule, test.rows, test.microbatches))));
  if (!verdict.plan) throw Error(verdict.diagnostics);
  return *verdict.plan;
}

// The same values as measure_torch.py, so that the two losses can be compared.
at::Tensor Wave(int64_t rows, int64_t columns, int seed) {
  return at::arange(rows * columns, at::kDouble)
      .square()
      .add(seed)
      .sin()
      .to(at::kFloat)
      .view({rows, columns});
}

Layer MakeLayer(const Case& test, int index, const LayerSpec& spec) {
  if (spec.name == "loss") {
    return {
        [](const LayerCall& call) { return Tensors{at::mse_loss(call.inputs[0], call.data[0])}; }};
  }
  const at::Tensor weight = Wave(test.width, test.width, index).mul(2 / std::sqrt(test.width));
  const at::Tensor bias = Wave(1, test.width, -index)[0].mul(0.1);
  return {
      [=](const LayerCall& call) {
        return Tensors{at::linear((index == 0 ? call.data : call.inputs)[0], weight, bias).relu()};
      },
      {{"weight", weight.set_requires_grad(true)}, {"bias", bias.set_requires_grad(true)}}};
}

size_t HeapBytes() {
  const auto heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

double Step(Executor& executor, const Case& test, const Fields& batch) {
  const Job& job = executor.plan().job();
  if (test.eval) {
    executor.EvalStep(CutBatch(job, Phase::kEval, batch));
    return executor.FinishEval().loss;
  }
  for (const at::Tensor& parameter : executor.parameters()) parameter.mutable_grad().reset();
  return executor.TrainStep(CutBatch(job, Phase::kTrain, batch)).loss;
}

void TakeTurn(Executor& executor, const Case& test, const Fields& batch, int rank) {
  std::vector<double> times(test.steps);
  std::vector<size_t> heap(test.steps);
  double loss = 0;
  for (int step = 0; step < test.steps; ++step) {
    const auto start = std::chrono::steady_clock::now();
    loss = Step(executor, test, batch);
    times[step] =
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
    heap[step] = HeapBytes();
  }
  double squares = 0;
  for (const at::Tensor& parameter : executor.parameters()) {
    if (parameter.grad().defined()) squares += parameter.grad().square().sum().item<double>();
  }
  fmt::print(
      R"({{"rank": {}, "loss": {}, "gradient_squares": {}, "receive_bytes": {}, )"
      R"("heap_bytes": [{}, {}], "step_ms": {}}})"
      "\n",
      rank, loss, squares, executor.receive_buffer_bytes(), heap[test.steps / 10], heap.back(),
      fmt::format("[{:.3f}]", fmt::join(std::span(times).last(std::min(test.steps, 200)), ", ")));
  std::fflush(stdout);
}

int Measure(const Case& test, const VerifiedPlan& plan, const Launch& launch) {
  at::set_num_threads(1);
  Executor executor(plan, Connect(launch), std::bind_front(MakeLayer, test),
                    {.transport = test.gloo_only ? MakeGlooTransport : MakeDefaultTransport,
                     .trace = !test.trace.empty()});
  const int64_t rows = test.rows * test.microbatches;
  const Fields batch{{"x", Wave(rows, test.width, 100)}, {"y", Wave(rows, test.width, 200)}};
  // No rank can take another's byte, since its turn ends only once all have begun theirs.
  for (char byte = 0; read(STDIN_FILENO, &byte, 1) == 1;)
    TakeTurn(executor, test, batch, launch.rank);
  if (!test.trace.empty()) executor.WriteTrace(test.trace);
  return 0;
}

}  // namespace
}  // namespace ppc

int main(int argc, char** argv) {
  ppc::Case test;
  CLI::App app(
      "Runs one case of tools/benchmarks/executor/benchmark.py on ppc's executor: a turn for every "
      "RANKS bytes of its input.");
  app.add_option("--schedule", test.schedule, "A Schedule.Kind");
  app.add_option("--ranks", test.ranks)->check(CLI::Range(1, 64));
  app.add_option("--blocks", test.blocks, "Linear + ReLU blocks in each stage");
  app.add_option("--width", test.width);
  app.add_option("--rows", test.rows, "In a microbatch");
  app.add_option("--microbatches", test.microbatches);
  app.add_option("--steps", test.steps, "In a turn")->check(CLI::PositiveNumber);
  app.add_flag("--eval", test.eval, "Evaluate, and do not train");
  app.add_flag("--gloo-only", test.gloo_only, "Send nothing through shared memory");
  app.add_option("--trace", test.trace, "Write a Perfetto timeline");
  CLI11_PARSE(app, argc, argv);
  try {
    const ppc::VerifiedPlan plan = ppc::PlanFor(test);
    const auto exits = ppc::RunLocalRanks(test.ranks, std::bind_front(ppc::Measure, test, plan));
    return std::ranges::all_of(exits, &ppc::RankExit::ok) ? 0 : 1;
  } catch (const ppc::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return error.diagnostics().ExitStatus();
  }
}
