// The connections of one member of a communicator: local sockets, so that ranks may be threads or
// processes.
//
// As over NVLink, a peer that has died or left looks like one that is slow: only Abort ends a wait.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <string>
#include <vector>

namespace ppc::nccl_double {

class Links {
 public:
  // There is one socket of each kind to every other member.
  enum Lane { kSend, kReceive, kCollective };

  // Thrown out of a kernel to end it.
  struct Aborted {};

  // All members give the same `id`, and no other communicator does.
  Links(std::string id, int size, int rank);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;
  ~Links();

  int size() const { return static_cast<int>(sockets_.size()); }
  int rank() const { return rank_; }

  // Does what it can without blocking. Returns whether all the sockets are there.
  bool TryConnect();

  // The two ends of a message channel greet each other before its first use. Neither call blocks.
  bool Greet(int peer, Lane lane);  // returns false if that was done before
  bool IsGreeted(int peer, Lane lane);

  void Write(int peer, Lane lane, const void* data, size_t bytes);
  void Read(int peer, Lane lane, void* data, size_t bytes);
  [[noreturn]] void HangUntilAborted();

  void Abort();

 private:
  struct Socket {
    int descriptor = -1;
    bool greeting_sent = false;
    bool greeting_received = false;
  };

  bool TryDial(int peer, Lane lane);
  void AcceptCallers();

  std::string id_;
  int rank_;
  int listener_ = -1;
  std::vector<std::array<Socket, 3>> sockets_;
  int missing_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace ppc::nccl_double
