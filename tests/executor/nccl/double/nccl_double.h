// CUDA and NCCL on the CPU, at least as strict as the real ones. docs/gpu.md lists its rules.
#pragma once

#include <functional>
#include <memory>

#include "device.h"
#include "log.h"
#include "ppc/executor/transport.h"
#include "transport/nccl/vendor_api.h"

namespace ppc::nccl_double {

struct Options {
  // Without one, a fault is printed and ends the process when the double is destroyed, so that a
  // test cannot overlook it.
  std::shared_ptr<Log> log;
  // Ignores a StreamWaitEvent call, given its index, to show that the call is needed.
  std::function<bool(int)> drops_wait;
  // Runs at the start of each EventQuery, to stand for a driver that blocks or fails.
  std::function<void()> on_query;
  // Keeps a call in progress, as a driver does whose queue of launches is full.
  std::function<bool()> holds_launch;
  LaunchOrder launch_order = LaunchOrder::kOverlapped;
  bool claims_order = false;  // even with LaunchOrder::kNone, to show that the order is needed
};

// One rank's device. The calling thread becomes its compute stream.
std::unique_ptr<nccl::VendorApi> MakeApi(Options options = {});

// The NCCL transport on the double, for CPU tensors. It is a TransportFactory.
std::unique_ptr<Transport> MakeTransport(const TransportContext& context);

}  // namespace ppc::nccl_double
