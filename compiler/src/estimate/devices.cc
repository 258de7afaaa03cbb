#include "ppc/compiler/devices.h"

#include <algorithm>

#include "estimate/real.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

using enum Device::Generation;

// The shares of the peak are fitted for the A100, the H100 and the B200, and borrowed for the rest.
constexpr Device kDevices[] = {
    {"v100-16gb", kF16, 16, 125, 15.7, 900, 150, 50, 0.71},
    {"v100-32gb", kF16, 32, 125, 15.7, 900, 150, 50, 0.71},
    {"a100-40gb", kBf16, 40, 312, 156, 1555, 300, 100, 0.71},
    {"a100-80gb", kBf16, 80, 312, 156, 2039, 300, 100, 0.71},
    {"l40s", kFp8, 45, 362, 183, 864, 32, 50, 0.59},
    {"h100", kFp8, 80, 989, 495, 3350, 450, 200, 0.59},
    {"h200", kFp8, 140, 989, 495, 4800, 450, 200, 0.59},
    {"b200", kFp8, 179, 2250, 1100, 7700, 900, 400, 0.465},
    {"mi300x", kFp8, 192, 1307, 654, 5300, 448, 400, 0.465},
};

constexpr double kShareOfMemorySpeed = 0.9;
constexpr double kShareOfNodeLink = 0.76;
constexpr double kShareOfNetwork = 0.9;
constexpr double kNodeLatencyUs = 3;
constexpr double kNetworkLatencyUs = 10;

constexpr double kRuntimeGib = 3;  // the driver's part, the CUDA context and NCCL's buffers
constexpr double kReservedPerAllocated = 1.06;

}  // namespace

int64_t Device::UsableBytes() const {
  constexpr double kGibibyte = 1 << 30;
  return estimate::Whole((memory_gib - kRuntimeGib) / kReservedPerAllocated * kGibibyte);
}

double Device::MemoryBytesPerSecond() const {
  return kShareOfMemorySpeed * memory_gigabytes_per_second * 1e9;
}

v1::Network Device::Links(int64_t devices_per_node, double internode_gbps) const {
  const double gbps = internode_gbps > 0 ? internode_gbps : network_gbps * Real(devices_per_node);
  v1::Network links;
  links.mutable_within_node()->set_latency_us(kNodeLatencyUs);
  links.mutable_within_node()->set_bytes_per_second(
      std::round(kShareOfNodeLink * node_gigabytes_per_second * 1e9));
  links.mutable_between_nodes()->set_latency_us(kNetworkLatencyUs);
  links.mutable_between_nodes()->set_bytes_per_second(std::ceil(kShareOfNetwork * gbps * 1e9 / 8));
  return links;
}

std::span<const Device> Devices() { return kDevices; }

std::vector<std::string> DeviceNames() {
  std::vector<std::string> names;
  for (const Device& device : kDevices) names.emplace_back(device.name);
  return names;
}

const Device* FindDevice(std::string_view name) {
  const Device* device = std::ranges::find(kDevices, Lowered(name), &Device::name);
  return device == std::end(kDevices) ? nullptr : device;
}

}  // namespace ppc
