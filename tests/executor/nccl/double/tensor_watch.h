// Makes CPU tensors behave as a device's memory, with no help from the code under test.
#pragma once

#include <memory>

#include "device.h"

namespace ppc::nccl_double {

// For as long as the device lives, it is told of every ATen operation of the calling thread, and
// of every tensor that any thread frees.
void WatchTensors(const std::shared_ptr<Device>& device);

}  // namespace ppc::nccl_double
