// Trains a byte-level GPT on text files. The trainer owns the data and the optimizer, and the
// executor runs each step.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/randint.h>
#include <fmt/format.h>
#include <torch/optim/adamw.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <cstdio>

#include "layers.h"
#include "ppc/executor/executor.h"
#include "ppc/schemas/file_io.h"

namespace gpt {
namespace {

constexpr int64_t kMaxTextBytes = int64_t{1} << 30;
constexpr int64_t kMaxEvalRows = 512;

struct Settings {
  std::string plan;
  std::vector<std::string> texts;
  int nproc = 0;
  int steps = 300;
  std::string device = "auto";
  std::string trace;
};

// Every run of context + 1 bytes is a sample. The text's last tenth is held out.
class Corpus {
 public:
  Corpus(std::string text, int64_t context) {
    const int64_t size = std::ssize(text);
    const at::Tensor bytes = at::from_blob(text.data(), {size}, at::kByte).clone();
    train_ = bytes.slice(0, 0, size - size / 10).unfold(0, context + 1, 1);
    held_out_ =
        bytes.slice(0, size - size / 10).unfold(0, context + 1, context).slice(0, 0, kMaxEvalRows);
  }

  ppc::Fields Draw(int64_t rows, at::Generator& random) const {
    return FieldsOf(train_.index_select(0, at::randint(train_.size(0), {rows}, random, at::kLong)));
  }
  ppc::Fields HeldOut(int64_t replica, int64_t replicas) const {
    return FieldsOf(held_out_.slice(0, replica, std::nullopt, replicas));
  }

 private:
  static ppc::Fields FieldsOf(const at::Tensor& windows) {
    const at::Tensor bytes = windows.to(at::kLong);
    return {{"tokens", bytes.slice(1, 0, -1)}, {"labels", bytes.slice(1, 1)}};
  }

  at::Tensor train_;
  at::Tensor held_out_;
};

int64_t ContextOf(const ppc::Job& job) {
  if (job.data.empty() || job.data[0].shape.size() != 2 || !job.eval) {
    throw ppc::Error(ppc::Code::kBadInput, "the plan is not one of this trainer's model",
                     "compile samples/gpt/gpt.txtpb, or a copy with other sizes");
  }
  return ppc::ShapeOf(job.data[0], {{"b", 1}})[1];
}

std::string ReadText(const std::vector<std::string>& paths, int64_t context) {
  std::string text;
  for (const std::string& path : paths) text += ppc::ReadFile(path, kMaxTextBytes);
  const int64_t needed = 10 * (context + 1);
  if (std::ssize(text) < needed) {
    throw ppc::Error(
        ppc::Code::kBadInput,
        fmt::format("the text has {} bytes, which is too short to train on", text.size()),
        fmt::format("give at least {} bytes", needed));
  }
  return text;
}

double Evaluate(ppc::Executor& executor, const Corpus& corpus) {
  const ppc::Job& job = executor.plan().job();
  const std::vector<ppc::Microbatch> all = ppc::CutBatch(
      job, ppc::Phase::kEval, corpus.HeldOut(executor.position().dp_rank, job.sizes.dp));
  for (std::span rest(all); !rest.empty();) {
    const size_t count = std::min<size_t>(rest.size(), job.sizes.accumulation);
    executor.EvalStep(rest.first(count));
    rest = rest.subspan(count);
  }
  return executor.FinishEval().loss;
}

// A short warm-up, then a straight line down.
double LearningRate(int step, int steps) {
  return 4e-3 * std::min({1.0, step / 20.0, 0.1 + 1.5 * (steps - step) / steps});
}

void Train(const Settings& settings, const ppc::VerifiedPlan& plan, const std::string& text,
           const ppc::Launch& launch) {
  const ppc::Job& job = plan.job();
  const at::Device device = ppc::ChooseDevice(settings.device, launch.local_rank);
  ppc::Executor executor(plan, ppc::Connect(launch), Layers(job, device),
                         {.device = device, .trace = !settings.trace.empty()});
  torch::optim::AdamW optimizer(executor.parameters(),
                                torch::optim::AdamWOptions().betas({0.9, 0.95}));
  const Corpus corpus(text, ContextOf(job));
  at::Generator random = at::make_generator<at::CPUGeneratorImpl>(executor.position().dp_rank + 1);

  const auto start = std::chrono::steady_clock::now();
  for (int step = 1; step <= settings.steps; ++step) {
    const ppc::Fields batch = corpus.Draw(job.sizes.micro * job.sizes.accumulation, random);
    const double loss = executor.TrainStep(ppc::CutBatch(job, ppc::Phase::kTrain, batch)).loss;
    optimizer.param_groups()[0].options().set_lr(LearningRate(step, settings.steps));
    if (!executor.ClipGradients(1.0).overflow) optimizer.step();
    optimizer.zero_grad();
    if (launch.rank == 0 && (step == 1 || step % 25 == 0 || step == settings.steps)) {
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      fmt::print("step {:4}/{}  loss {:.4f}  {:5.1f} s\n", step, settings.steps, loss,
                 time.count());
      std::fflush(stdout);
    }
  }
  const double held_out = Evaluate(executor, corpus);
  if (launch.rank == 0) fmt::print("held-out loss {:.4f}\n", held_out);
  if (!settings.trace.empty()) executor.WriteTrace(settings.trace);
}

int ExitStatusOf(const std::function<int()>& action) {
  try {
    return action();
  } catch (const ppc::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return error.diagnostics().ExitStatus();
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}

int Run(const Settings& settings) {
  const ppc::VerifiedPlan plan = ppc::LoadVerifiedPlan(settings.plan);
  const std::string text = ReadText(settings.texts, ContextOf(plan.job()));
  const auto rank_main = [&](const ppc::Launch& launch) {
    return ExitStatusOf([&] {
      Train(settings, plan, text, launch);
      return 0;
    });
  };
  if (settings.nproc == 0) return rank_main(ppc::ReadLaunch());
  int status = 0;
  for (const ppc::RankExit& exit : ppc::RunLocalRanks(settings.nproc, rank_main)) {
    status = std::max(status, exit.signal != 0 ? 1 : exit.status);
  }
  return status;
}

}  // namespace
}  // namespace gpt

int main(int argc, char** argv) {
  gpt::Settings settings;
  CLI::App app("Trains a byte-level GPT on text files, from a plan of samples/gpt/gpt.txtpb.");
  app.add_option("PLAN", settings.plan, "The compiled plan")->required();
  app.add_option("TEXT", settings.texts, "The files to train on")->required();
  app.add_option("--nproc", settings.nproc, "Start this many local ranks; else use a launcher")
      ->check(CLI::Range(1, 1024));
  app.add_option("--steps", settings.steps, "Training steps")->check(CLI::PositiveNumber);
  app.add_option("--device", settings.device, "auto, cpu, cuda or cuda:N");
  app.add_option("--trace", settings.trace, "Write a Perfetto timeline to this file");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return gpt::ExitStatusOf([&] { return gpt::Run(settings); });
}
