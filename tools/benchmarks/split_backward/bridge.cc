// Offers the split backward pass to Python as torch.ops.ppc_split, for its benchmark and for the
// tests on graphs that Python modules make. torch.ops releases the GIL around each call.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "ppc/executor/split_backward.h"

namespace {

using OptionalTensors = c10::List<std::optional<at::Tensor>>;

// Counts the bytes of the CPU tensors that are made after it is installed.
class CountingAllocator : public c10::Allocator {
 public:
  static CountingAllocator& Get() {
    static auto* allocator = new CountingAllocator;  // Tensors may outlive every static.
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    const std::scoped_lock lock(mutex_);
    sizes_[data] = static_cast<int64_t>(bytes);
    live_ += static_cast<int64_t>(bytes);
    peak_ = std::max(peak_, live_);
    return {data, data, &Free, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &Free; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  // The bytes that are live now, and the most that were since the last call.
  std::tuple<int64_t, int64_t> Read() {
    const std::scoped_lock lock(mutex_);
    return {live_, std::exchange(peak_, live_)};
  }

 private:
  static void Free(void* data) {
    CountingAllocator& self = Get();
    const std::scoped_lock lock(self.mutex_);
    if (auto entry = self.sizes_.extract(data)) self.live_ -= entry.mapped();
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::unordered_map<void*, int64_t> sizes_;
  int64_t live_ = 0;
  int64_t peak_ = 0;
};

std::deque<ppc::PendingWeightGradients>& Pending() {
  static auto* pending = new std::deque<ppc::PendingWeightGradients>;
  return *pending;
}

OptionalTensors ToOptional(const std::vector<at::Tensor>& tensors) {
  OptionalTensors result;
  for (const at::Tensor& tensor : tensors) {
    result.push_back(tensor.defined() ? std::optional(tensor) : std::nullopt);
  }
  return result;
}

std::tuple<OptionalTensors, std::string> Input(at::TensorList outputs, at::TensorList gradients,
                                               at::TensorList inputs) {
  ppc::InputBackward result = ppc::BackwardInput(outputs, gradients, inputs);
  Pending().push_back(std::move(result.weights));
  return {ToOptional(result.input_gradients), result.opaque_node};
}

// Runs the oldest second half.
void Weight() {
  if (Pending().empty()) throw std::logic_error("backward_weight needs a backward_input first");
  ppc::PendingWeightGradients oldest = std::move(Pending().front());
  Pending().pop_front();
  oldest.Accumulate();
}

OptionalTensors Whole(at::TensorList outputs, at::TensorList gradients, at::TensorList inputs) {
  return ToOptional(ppc::BackwardWhole(outputs, gradients, inputs));
}

std::tuple<int64_t, int64_t> Memory() {
  c10::SetCPUAllocator(&CountingAllocator::Get(), /*priority=*/1);
  return CountingAllocator::Get().Read();
}

}  // namespace

TORCH_LIBRARY(ppc_split, library) {
  library.def("backward_input", &Input);
  library.def("backward_weight", &Weight);
  library.def("backward_whole", &Whole);
  library.def("memory", &Memory);
}
