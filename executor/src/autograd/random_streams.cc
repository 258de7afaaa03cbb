#include "autograd/random_streams.h"

#include <ATen/Context.h>
#include <torch/csrc/autograd/function.h>

#include <cstring>
#include <limits>
#include <mutex>

namespace ppc::runtime {
namespace {

namespace autograd = torch::autograd;

// The increment and the output function of the SplitMix64 generator.
constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

at::Generator CpuGenerator() { return at::globalContext().defaultGenerator(at::kCPU); }

at::CPUGeneratorImpl& ImplOf(const at::Generator& cpu) { return *cpu.get<at::CPUGeneratorImpl>(); }

// The wyrand generator. It takes one multiplication, and each run of a layer needs 312 numbers.
uint64_t NextWords(uint64_t& state) {
  state += 0xa0761d6478bd642f;
  const __uint128_t product = static_cast<__uint128_t>(state) * (state ^ 0xe7037ed1a0b428db);
  return static_cast<uint64_t>(product >> 64) ^ static_cast<uint64_t>(product);
}

// The engine's own seeding keeps 32 bits, so streams would repeat after some 100,000 runs.
at::mt19937_data_pod FreshState(uint64_t seed) {
  at::mt19937_data_pod data;
  data.seed_ = seed;
  data.left_ = 1;
  data.seeded_ = true;
  data.next_ = 0;
  for (size_t i = 0; i < data.state_.size(); i += 2) {
    const uint64_t words = NextWords(seed);
    std::memcpy(&data.state_[i], &words, sizeof words);
  }
  return data;
}

}  // namespace

uint64_t PeekRandomKey() {
  at::Generator cpu = CpuGenerator();
  const std::scoped_lock lock(cpu.mutex());
  at::mt19937 copy = ImplOf(cpu).engine();
  const uint64_t high = copy();
  return (high << 32) | copy();
}

void SpendRandomKey() {
  at::Generator cpu = CpuGenerator();
  const std::scoped_lock lock(cpu.mutex());
  ImplOf(cpu).random64();
}

uint64_t DeriveSeed(uint64_t key, std::initializer_list<int64_t> path) {
  for (const int64_t part : path) key = Mix(Mix(key + kGolden) + static_cast<uint64_t>(part));
  return key;
}

class RandomStreams::Hook : public autograd::FunctionPreHook {
 public:
  Hook(std::shared_ptr<RandomStreams> streams, int layer, uint64_t seed)
      : streams_(std::move(streams)), layer_(layer), seed_(seed) {}

  // Autograd runs the latest nodes first, so it finishes a layer before it starts the previous one.
  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    if (layer_ < streams_->backward_layer_) {
      streams_->backward_layer_ = layer_;
      streams_->Seed(seed_);
    }
    return gradients;
  }

 private:
  std::shared_ptr<RandomStreams> streams_;  // A layer may keep its graph beyond the step.
  int layer_;
  uint64_t seed_;
};

RandomStreams::BackwardPass::BackwardPass(RandomStreams& streams) : streams_(streams) {
  streams_.backward_layer_ = std::numeric_limits<int>::max();
}

RandomStreams::RandomStreams(at::Device device) : cpu_(CpuGenerator()) {
  if (!device.is_cpu()) device_ = at::globalContext().defaultGenerator(device);
}

void RandomStreams::Borrow() {
  {
    const std::scoped_lock lock(cpu_.mutex());
    at::CPUGeneratorImpl& cpu = ImplOf(cpu_);
    borrowed_.emplace(cpu.engine(), cpu.next_float_normal_sample(),
                      cpu.next_double_normal_sample());
  }
  if (!device_.defined()) return;
  const std::scoped_lock lock(device_.mutex());
  borrowed_->device_state = device_.get_state();
}

void RandomStreams::Seed(uint64_t seed) {
  Drew();
  if (!borrowed_) Borrow();
  engine_.set_data(FreshState(seed));
  {
    const std::scoped_lock lock(cpu_.mutex());
    at::CPUGeneratorImpl& cpu = ImplOf(cpu_);
    cpu.set_engine(engine_);
    cpu.set_next_float_normal_sample(std::nullopt);
    cpu.set_next_double_normal_sample(std::nullopt);
  }
  if (!device_.defined()) return;
  const std::scoped_lock lock(device_.mutex());
  device_.set_current_seed(seed);  // This sets its offset to 0.
}

void RandomStreams::GiveBack() {
  if (!borrowed_) return;
  Drew();
  {
    const std::scoped_lock lock(cpu_.mutex());
    at::CPUGeneratorImpl& cpu = ImplOf(cpu_);
    cpu.set_engine(borrowed_->engine);
    cpu.set_next_float_normal_sample(borrowed_->float_normal);
    cpu.set_next_double_normal_sample(borrowed_->double_normal);
  }
  if (borrowed_->device_state.defined()) {
    const std::scoped_lock lock(device_.mutex());
    device_.set_state(borrowed_->device_state);
  }
  borrowed_.reset();
}

bool RandomStreams::Drew() {
  if (drew_ || !borrowed_) return drew_;
  {
    const std::scoped_lock lock(cpu_.mutex());
    drew_ = ImplOf(cpu_).engine().data().next_ != 0;
  }
  if (drew_ || !device_.defined()) return drew_;
  const std::scoped_lock lock(device_.mutex());
  drew_ = device_.get_offset() != 0;
  return drew_;
}

// In front, since the trainer's own hooks on the tensor may draw.
void RandomStreams::SeedOnWayBack(const at::Tensor& output, int layer, uint64_t seed) {
  auto& hooks = output.grad_fn()->tensor_pre_hooks();
  hooks.insert(hooks.begin(), std::make_unique<Hook>(shared_from_this(), layer, seed));
}

}  // namespace ppc::runtime
