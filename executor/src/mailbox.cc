#include "mailbox.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <random>
#include <stdexcept>
#include <thread>

namespace ppc::runtime {
namespace {

constexpr uint32_t kCells = 32;
constexpr size_t kCacheLine = 64;

}  // namespace

// std::atomic's own wait is private to a process, so these use the futex directly.
struct alignas(kCacheLine) Mailbox::Counter {
  std::atomic<uint32_t> value;  // wraps around
  std::atomic<bool> has_sleeper;

  void Advance() {
    ++value;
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
  struct alignas(kCacheLine) Cell {
    size_t size;
    char bytes[kMaxMessageBytes];
  } cells[kCells];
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
  AwaitChange(ring_->read, static_cast<uint32_t>(done_ - kCells));
  Ring::Cell& cell = ring_->cells[done_++ % kCells];
  cell.size = 0;
  for (const at::Tensor& tensor : tensors) {
    std::memcpy(cell.bytes + cell.size, tensor.const_data_ptr(), tensor.nbytes());
    cell.size += tensor.nbytes();
  }
  ring_->written.Advance();
}

uint64_t Mailbox::Expect(std::span<const at::Tensor> tensors) {
  if (expected_.size() == kCells) Deliver(done_ + 1);
  expected_.emplace_back(tensors.begin(), tensors.end());
  return done_ + expected_.size();
}

void Mailbox::Deliver(uint64_t number) {
  for (; done_ < number; ++done_, expected_.pop_front()) {
    AwaitChange(ring_->written, static_cast<uint32_t>(done_));
    const Ring::Cell& cell = ring_->cells[done_ % kCells];
    if (cell.size != BytesOf(expected_.front())) {
      throw std::runtime_error(fmt::format("a message of {} bytes met a receive of {}", cell.size,
                                           BytesOf(expected_.front())));
    }
    const char* next = cell.bytes;
    for (const at::Tensor& tensor : expected_.front()) {
      std::memcpy(tensor.data_ptr(), next, tensor.nbytes());
      next += tensor.nbytes();
    }
    ring_->read.Advance();
  }
}

}  // namespace ppc::runtime
