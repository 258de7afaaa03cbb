// The random numbers of one step.
//
// Each run of a layer draws from a stream of its own, which follows from the trainer's CPU
// generator and from where in the batch and the model it is. So it does not depend on the split or
// the schedule, and a replay needs no saved state. The streams borrow LibTorch's default
// generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>

namespace ppc::runtime {

// The CPU generator's next number, which stays its next.
uint64_t PeekRandomKey();
// Draws that number, so that the next step gets another key.
void SpendRandomKey();

// A seed that is unrelated to `key`, and to that of any other path.
uint64_t DeriveSeed(uint64_t key, std::initializer_list<int64_t> path);

class RandomStreams : public std::enable_shared_from_this<RandomStreams> {
 public:
  explicit RandomStreams(at::Device device);

  // Starts a stream. The trainer's states are set aside until GiveBack.
  void Seed(uint64_t seed);
  void GiveBack();
  // Whether any stream has been drawn from.
  bool Drew();

  // Makes a backward pass start a stream when it reaches `output`, which `layer` has made.
  void SeedOnWayBack(const at::Tensor& output, int layer, uint64_t seed);

  // That holds only while one of these lives: a layer may use autograd in its forward too.
  class BackwardPass {
   public:
    explicit BackwardPass(RandomStreams& streams);
    ~BackwardPass() { streams_.backward_layer_ = 0; }
    BackwardPass(const BackwardPass&) = delete;
    BackwardPass& operator=(const BackwardPass&) = delete;

   private:
    RandomStreams& streams_;
  };

 private:
  class Hook;
  struct Borrowed {
    at::mt19937 engine;
    std::optional<float> float_normal;
    std::optional<double> double_normal;
    at::Tensor device_state;
  };

  void Borrow();

  at::Generator cpu_;
  at::Generator device_;  // undefined on the CPU
  at::mt19937 engine_;    // kept, since making one is slower than filling it
  std::optional<Borrowed> borrowed_;
  bool drew_ = false;
  int backward_layer_ = 0;  // a backward pass has yet to reach the layers before this
};

}  // namespace ppc::runtime
