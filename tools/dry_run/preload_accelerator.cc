// Lets a CPU build of PyTorch read `device=0` as cuda:0, which is how most scripts name their
// device.
#include <cstdint>

// The layout of std::optional<c10::DeviceType>.
struct OptionalDeviceType {
  int8_t type;
  bool is_present;
};

namespace at::accelerator {

// A caller that insists on an accelerator gets CUDA. Those that only ask, as autograd does before
// it uses streams, hear of none.
// NOLINTNEXTLINE(readability-identifier-naming,misc-use-internal-linkage): PyTorch's own symbol
OptionalDeviceType getAccelerator(bool checked) {
  constexpr int8_t kCuda = 1;
  return {kCuda, checked};
}

}  // namespace at::accelerator
