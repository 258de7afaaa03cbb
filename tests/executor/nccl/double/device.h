// The streams of one pretended GPU, and the check that they never race.
//
// Each stream counts its kernels, and has a vector clock: how many kernels of every stream are
// known to end before its next one starts. Only a wait advances the other entries. Two accesses to
// a byte, one of them a write, must be ordered by these clocks. That is decided when they are
// issued, so the verdict does not depend on how the threads happen to run.
//
// Stream 0 is the compute stream, whose kernels are the ATen operations of the rank's own thread.
// A wait does not hold that thread; its next operation does. Every other stream is a thread.
#pragma once

#include <array>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

#include "log.h"

namespace ppc::nccl_double {

struct Access {
  const void* data;
  size_t bytes;
  bool writes;
  std::string_view operation;  // must outlive the device
};

// What NCCL_LAUNCH_ORDER_IMPLICIT promises: nothing, that a kernel starts only after those launched
// before it have started, or before CUDA 12.3 that it starts only after they have ended. With no
// promise, two kernels in flight may start in either order, and ranks may deadlock: that is a
// fault.
enum class LaunchOrder { kNone, kOverlapped, kSerial };

class Device {
 public:
  static constexpr size_t kCompute = 0;
  static constexpr size_t kMaxStreams = 16;
  using Clock = std::array<uint64_t, kMaxStreams>;

  Device(std::shared_ptr<Log> log, LaunchOrder order) : log_(std::move(log)), order_(order) {}
  ~Device();

  size_t CreateStream();

  // The point after all that the stream holds now.
  Clock Now(size_t stream);
  void StreamWait(size_t stream, const Clock& point);
  bool Reached(const Clock& point);
  // Blocks, and orders all later compute after the point.
  void HostWait(const Clock& point);

  // Returns at once, with the point at which the kernel will have ended.
  Clock Launch(size_t stream, std::span<const Access> accesses, std::function<void()> kernel);

  // An operation on the compute stream is about to run. Blocks for that stream's waits.
  void Compute(std::span<const Access> accesses);

  // A GPU's allocator may hand a freed block straight to the next operation, so a free is a write.
  // Returns false if a kernel may still touch the block, which must then be leaked.
  bool Free(const void* data, size_t bytes);

 private:
  struct Record {
    Access access;
    uint64_t tick;
  };

  struct Kernel {
    Clock after;
    uint64_t number;  // among the launches on all streams
    std::function<void()> run;
  };

  struct Stream {
    Clock clock{};
    uint64_t finished = 0;
    std::deque<Record> history;  // what some other stream is not yet ordered after
    std::deque<Kernel> queue;
    std::thread thread;
  };

  void RunStream(size_t index);
  // These need the mutex.
  bool IsReached(const Clock& point) const;
  bool MayStart(const Kernel& kernel) const;
  void CheckLaunchOrder(size_t stream);
  bool IsOrdered(size_t stream, const Access& access);
  void Track(size_t stream, std::span<const Access> accesses);
  void ForgetSettledAccesses();

  std::shared_ptr<Log> log_;
  LaunchOrder order_;
  uint64_t launched_ = 0;
  uint64_t started_ = 0;
  uint64_t ended_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Stream> streams_{1};
  bool closing_ = false;
};

}  // namespace ppc::nccl_double
