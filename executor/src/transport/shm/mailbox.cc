#include "transport/shm/mailbox.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <stdexcept>
#include <thread>

namespace ppc::runtime {
namespace {

// It must divide the counters' range. A container's /dev/shm often has only 64 MiB in all.
constexpr uint32_t kRingBytes = uint32_t{2} << 20;
constexpr size_t kCacheLine = 64;

// A message is its size and then its bytes, up to the end of a cache line.
uint32_t RoomFor(size_t bytes) {
  return static_cast<uint32_t>((sizeof bytes + bytes + kCacheLine - 1) / kCacheLine * kCacheLine);
}

}  // namespace

// std::atomic's own wait is private to a process, so these use the futex directly.
struct alignas(kCacheLine) Mailbox::Counter {
  std::atomic<uint32_t> value;  // in bytes; it wraps around
  std::atomic<bool> has_sleeper;

  void Advance(uint32_t bytes) {
    value += bytes;
    if (has_sleeper) syscall(SYS_futex, &value, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }

  void Doze(uint32_t from) {
    const timespec patience{0, 20'000'000};
    has_sleeper = true;
    syscall(SYS_futex, &value, FUTEX_WAIT, from, &patience, nullptr, 0);
    has_sleeper = false;
  }
};

// New shared memory is all zeros, which is an empty ring.
struct Mailbox::Ring {
  Counter written;
  Counter read;
  char bytes[kRingBytes];

  // Both move `at` past what they copy.
  void Write(uint32_t& at, const void* from, size_t size) {
    const size_t first = std::min<size_t>(size, kRingBytes - at % kRingBytes);
    std::copy_n(static_cast<const char*>(from), first, bytes + at % kRingBytes);
    std::copy_n(static_cast<const char*>(from) + first, size - first, bytes);
    at += size;
  }

  void Read(uint32_t& at, void* to, size_t size) const {
    const size_t first = std::min<size_t>(size, kRingBytes - at % kRingBytes);
    std::copy_n(bytes + at % kRingBytes, first, static_cast<char*>(to));
    std::copy_n(bytes, size - first, static_cast<char*>(to) + first);
    at += size;
  }
};

size_t BytesOf(std::span<const at::Tensor> tensors) {
  size_t bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += tensor.nbytes();
  return bytes;
}

Mailbox::Ring* Mailbox::Map(int descriptor) {
  struct stat status{};
  const bool fits = fstat(descriptor, &status) == 0 && status.st_size == sizeof(Ring);
  void* memory =
      fits ? mmap(nullptr, sizeof(Ring), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0)
           : MAP_FAILED;
  close(descriptor);
  return memory == MAP_FAILED ? nullptr : static_cast<Ring*>(memory);
}

std::unique_ptr<Mailbox> Mailbox::Create(Waiting waiting) {
  std::random_device random;
  std::string name = fmt::format("/ppc-{:08x}{:08x}{:08x}", random(), random(), random());
  const int descriptor = shm_open(name.c_str(), O_CREAT | O_EXCL | O_RDWR, S_IRUSR | S_IWUSR);
  if (descriptor < 0) return nullptr;
  // Reserving the pages turns a full /dev/shm into a refusal here, and not a SIGBUS later.
  const bool reserved = posix_fallocate(descriptor, 0, sizeof(Ring)) == 0;
  std::unique_ptr<Mailbox> mailbox(new Mailbox(std::move(name), Map(descriptor), waiting));
  return reserved && mailbox->ring_ != nullptr ? std::move(mailbox) : nullptr;
}

std::unique_ptr<Mailbox> Mailbox::Open(const std::string& name, Waiting waiting) {
  const int descriptor = name.starts_with("/ppc-") ? shm_open(name.c_str(), O_RDWR, 0) : -1;
  Ring* ring = descriptor < 0 ? nullptr : Map(descriptor);
  return std::unique_ptr<Mailbox>(ring == nullptr ? nullptr : new Mailbox("", ring, waiting));
}

Mailbox::~Mailbox() {
  Unlink();
  if (ring_ != nullptr) munmap(ring_, sizeof(Ring));
}

void Mailbox::Unlink() {
  if (!name_.empty()) shm_unlink(name_.c_str());
  name_.clear();
}

void Mailbox::AwaitChange(Counter& counter, uint32_t from) const {
  if (counter.value != from) return;
  const auto sleep_at = std::chrono::steady_clock::now() + waiting_.spin;
  while (counter.value == from) {
    if (*waiting_.aborted) throw std::runtime_error("the transport was aborted");
    // It yields, since the other end may be waiting for this very core.
    std::chrono::steady_clock::now() < sleep_at ? std::this_thread::yield() : counter.Doze(from);
  }
}

void Mailbox::Send(std::span<const at::Tensor> tensors) {
  const size_t size = BytesOf(tensors);
  uint32_t at = ring_->written.value;
  for (uint32_t read = ring_->read.value; at - read + RoomFor(size) > kRingBytes;
       read = ring_->read.value) {
    AwaitChange(ring_->read, read);
  }
  ring_->Write(at, &size, sizeof size);
  for (const at::Tensor& tensor : tensors) {
    ring_->Write(at, tensor.const_data_ptr(), tensor.nbytes());
  }
  ring_->written.Advance(RoomFor(size));
}

uint64_t Mailbox::Expect(std::span<const at::Tensor> tensors) {
  const uint32_t room = RoomFor(BytesOf(tensors));
  while (expected_room_ + room > kRingBytes) Deliver(delivered_ + 1);
  expected_room_ += room;
  expected_.emplace_back(tensors.begin(), tensors.end());
  return delivered_ + expected_.size();
}

void Mailbox::Deliver(uint64_t number) {
  for (; delivered_ < number; ++delivered_, expected_.pop_front()) {
    uint32_t at = ring_->read.value;
    AwaitChange(ring_->written, at);
    size_t size = 0;
    ring_->Read(at, &size, sizeof size);
    if (size != BytesOf(expected_.front())) {
      throw std::runtime_error(fmt::format("a message of {} bytes met a receive of {}", size,
                                           BytesOf(expected_.front())));
    }
    for (const at::Tensor& tensor : expected_.front()) {
      ring_->Read(at, tensor.data_ptr(), tensor.nbytes());
    }
    expected_room_ -= RoomFor(size);
    ring_->read.Advance(RoomFor(size));
  }
}

}  // namespace ppc::runtime
