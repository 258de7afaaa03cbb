// What the double has seen on one rank.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <utility>

namespace ppc::nccl_double {

class Log {
 public:
  // A use of the API that would hang, crash or corrupt data on a GPU. The first one is kept, and
  // becomes the asynchronous error of every communicator.
  void Fault(std::string message) {
    const std::scoped_lock lock(mutex_);
    if (fault_.empty()) fault_ = std::move(message);
  }

  std::string fault() const {
    const std::scoped_lock lock(mutex_);
    return fault_;
  }

  std::atomic<int> stream_waits = 0;
  std::atomic<int> host_waits = 0;  // points of the compute stream that the host has asked about
  std::atomic<int> events_created = 0;
  std::atomic<int> channels_connected = 0;
  std::atomic<int> algorithms_connected = 0;  // each would allocate buffers on the device
  std::atomic<int> comms_with_one_channel = 0;
  std::atomic<int> comms_aborted = 0;
  std::atomic<int> live_handles = 0;  // streams, events and communicators

 private:
  mutable std::mutex mutex_;
  std::string fault_;
};

}  // namespace ppc::nccl_double
