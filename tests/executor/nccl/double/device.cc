#include "device.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <stdexcept>
#include <utility>

namespace ppc::nccl_double {
namespace {

bool Overlap(const Access& a, const Access& b) {
  const auto begin = [](const Access& access) { return reinterpret_cast<uintptr_t>(access.data); };
  return std::max(begin(a), begin(b)) < std::min(begin(a) + a.bytes, begin(b) + b.bytes);
}

std::string Describe(const Access& access, size_t stream) {
  return fmt::format("{} {} {} bytes on the {} stream", access.operation,
                     access.writes ? "writes" : "reads", access.bytes,
                     stream == Device::kCompute ? "compute" : "communication");
}

}  // namespace

Device::~Device() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (Stream& stream : streams_) {
    if (stream.thread.joinable()) stream.thread.join();
  }
}

size_t Device::CreateStream() {
  const std::scoped_lock lock(mutex_);
  const size_t index = streams_.size();
  if (index == kMaxStreams) throw std::runtime_error("the double has no more streams");
  streams_.emplace_back().thread = std::thread([this, index] { RunStream(index); });
  return index;
}

Device::Clock Device::Now(size_t stream) {
  const std::scoped_lock lock(mutex_);
  return streams_[stream].clock;
}

void Device::StreamWait(size_t stream, const Clock& point) {
  const std::scoped_lock lock(mutex_);
  Clock& clock = streams_[stream].clock;
  for (size_t i = 0; i < kMaxStreams; ++i) clock[i] = std::max(clock[i], point[i]);
  ForgetSettledAccesses();
}

bool Device::Reached(const Clock& point) {
  const std::scoped_lock lock(mutex_);
  return IsReached(point);
}

void Device::HostWait(const Clock& point) {
  StreamWait(kCompute, point);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return IsReached(point); });
}

Device::Clock Device::Launch(size_t stream, std::span<const Access> accesses,
                             std::function<void()> kernel) {
  const std::scoped_lock lock(mutex_);
  if (order_ == LaunchOrder::kNone) CheckLaunchOrder(stream);
  streams_[stream].queue.push_back({streams_[stream].clock, launched_++, std::move(kernel)});
  Track(stream, accesses);
  changed_.notify_all();
  return streams_[stream].clock;
}

void Device::Compute(std::span<const Access> accesses) {
  std::unique_lock lock(mutex_);
  Track(kCompute, accesses);
  changed_.wait(lock, [&] { return IsReached(streams_[kCompute].clock); });
}

bool Device::Free(const void* data, size_t bytes) {
  const Access free{data, bytes, /*writes=*/true, "freeing a tensor"};
  std::unique_lock lock(mutex_);
  if (!IsOrdered(kCompute, free)) return false;
  // Unlike a GPU's allocator, malloc does not know about streams.
  Clock last_use{};
  for (size_t i = kCompute + 1; i < streams_.size(); ++i) {
    for (const Record& record : std::views::reverse(streams_[i].history)) {
      if (record.tick <= streams_[i].finished) break;
      if (Overlap(record.access, free)) last_use[i] = std::max(last_use[i], record.tick);
    }
  }
  changed_.wait(lock, [&] { return IsReached(last_use); });
  return true;
}

void Device::RunStream(size_t index) {
  std::unique_lock lock(mutex_);
  Stream& stream = streams_[index];
  while (true) {
    changed_.wait(lock,
                  [&] { return stream.queue.empty() ? closing_ : MayStart(stream.queue.front()); });
    if (stream.queue.empty()) return;
    const Kernel kernel = std::move(stream.queue.front());
    stream.queue.pop_front();
    ++started_;
    changed_.notify_all();
    lock.unlock();
    kernel.run();
    lock.lock();
    ++stream.finished;
    ++ended_;
    changed_.notify_all();
  }
}

// A compute operation has ended by the time that its thread does anything else.
bool Device::IsReached(const Clock& point) const {
  for (size_t i = kCompute + 1; i < streams_.size(); ++i) {
    if (streams_[i].finished < point[i]) return false;
  }
  return true;
}

bool Device::MayStart(const Kernel& kernel) const {
  const uint64_t before = order_ == LaunchOrder::kSerial ? ended_ : started_;
  return IsReached(kernel.after) && (order_ == LaunchOrder::kNone || before == kernel.number);
}

void Device::CheckLaunchOrder(size_t stream) {
  for (size_t other = kCompute + 1; other < streams_.size(); ++other) {
    if (streams_[stream].clock[other] == streams_[other].clock[other]) continue;
    log_->Fault("unordered launch: kernels of two streams may start in either order");
  }
}

bool Device::IsOrdered(size_t stream, const Access& access) {
  for (size_t other = 0; other < streams_.size(); ++other) {
    if (other == stream) continue;
    for (const auto& [earlier, tick] : std::views::reverse(streams_[other].history)) {
      if (tick <= streams_[stream].clock[other]) break;
      if (!(earlier.writes || access.writes) || !Overlap(earlier, access)) continue;
      log_->Fault(fmt::format("unordered access: {}, and no event puts it after {}",
                              Describe(access, stream), Describe(earlier, other)));
      return false;
    }
  }
  return true;
}

void Device::Track(size_t stream, std::span<const Access> accesses) {
  const uint64_t tick = ++streams_[stream].clock[stream];
  for (const Access& access : accesses) {
    IsOrdered(stream, access);
    streams_[stream].history.push_back({access, tick});
  }
}

void Device::ForgetSettledAccesses() {
  for (size_t i = 0; i < streams_.size(); ++i) {
    uint64_t settled = i == kCompute ? UINT64_MAX : streams_[i].finished;
    for (const Stream& stream : streams_) settled = std::min(settled, stream.clock[i]);
    std::deque<Record>& history = streams_[i].history;
    while (!history.empty() && history.front().tick <= settled) history.pop_front();
  }
}

}  // namespace ppc::nccl_double
