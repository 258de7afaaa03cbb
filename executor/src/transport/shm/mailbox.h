// A one-way queue of small messages between two processes on one machine, in shared memory.
//
// No thread moves the data: a send copies into a ring, and the receiver copies out when it
// waits. A receive that would leave more than a ring's worth open first finishes the oldest. So a
// send finds room once its own receive has been issued, which is all that the STRICT proof needs.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace ppc::runtime {

class Mailbox {
 public:
  static constexpr size_t kMaxMessageBytes = size_t{1} << 20;

  struct Waiting {
    std::chrono::microseconds spin;    // before it sleeps
    const std::atomic<bool>* aborted;  // makes it throw
  };

  // The receiver creates it, and the sender opens it by name. Both give null where they cannot, as
  // on another machine.
  static std::unique_ptr<Mailbox> Create(Waiting waiting);
  static std::unique_ptr<Mailbox> Open(const std::string& name, Waiting waiting);
  ~Mailbox();
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;

  const std::string& name() const { return name_; }
  // Removes the name, so that the memory goes with the processes however they end.
  void Unlink();

  void Send(std::span<const at::Tensor> tensors);
  // Returns the number of the message, from 1.
  uint64_t Expect(std::span<const at::Tensor> tensors);
  // Fills the tensors of all messages up to that one.
  void Deliver(uint64_t number);

 private:
  struct Counter;
  struct Ring;

  Mailbox(std::string name, Ring* ring, Waiting waiting)
      : name_(std::move(name)), ring_(ring), waiting_(waiting) {}
  static Ring* Map(int descriptor);
  void AwaitChange(Counter& counter, uint32_t from) const;

  std::string name_;  // empty unless it is this end's to remove
  Ring* ring_;
  Waiting waiting_;
  uint64_t delivered_ = 0;
  uint32_t expected_room_ = 0;  // in the ring
  std::deque<std::vector<at::Tensor>> expected_;
};

size_t BytesOf(std::span<const at::Tensor> tensors);

}  // namespace ppc::runtime
