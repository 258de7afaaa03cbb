// The accelerators that ppc knows by name. docs/estimates.md says where the figures come from.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ppc/v1/model.pb.h"

namespace ppc {

struct Device {
  // Named for the precision that it added to those of the one before.
  enum class Generation { kF16, kBf16, kFp8 };

  std::string_view name;
  Generation generation;
  double memory_gib;
  // The maker's peaks. Links count one direction.
  double half_tflops;    // for dense 16-bit matrices
  double single_tflops;  // and for f32, with TF32 where there is one
  double memory_gigabytes_per_second;
  double node_gigabytes_per_second;  // to the other devices of its node
  double network_gbps;               // its share of the node's network, if nobody says
  double share_of_peak;              // what large matrix products reach in training

  bool HasBf16() const { return generation >= Generation::kBf16; }
  bool HasFp8() const { return generation >= Generation::kFp8; }
  // Transformer Engine's fused attention, and grouped matrix products.
  bool HasFusedKernels() const { return generation >= Generation::kBf16; }

  // What is left for tensors, beside the CUDA context, NCCL's buffers and fragmentation.
  int64_t UsableBytes() const;
  double MemoryBytesPerSecond() const;  // as kernels reach it
  // `internode_gbps` is for a whole node; 0 takes the usual figure.
  v1::Network Links(int64_t devices_per_node, double internode_gbps) const;
};

std::span<const Device> Devices();
std::vector<std::string> DeviceNames();
// In either case. Null for any other name.
const Device* FindDevice(std::string_view name);

}  // namespace ppc
