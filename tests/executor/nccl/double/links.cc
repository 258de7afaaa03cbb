#include "links.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace ppc::nccl_double {
namespace {

// A name in the abstract namespace leaves no file behind.
class Address {
 public:
  Address(const std::string& id, int rank) {
    (id + "/" + std::to_string(rank)).copy(address_.sun_path + 1, sizeof(address_.sun_path) - 1);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }

 private:
  sockaddr_un address_{.sun_family = AF_UNIX};
};

// What a caller says first.
struct Introduction {
  int rank;
  Links::Lane lane;  // as the one who accepts sees it
};

int Checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

Links::Lane OtherEnd(Links::Lane lane) {
  if (lane == Links::kCollective) return lane;
  return lane == Links::kSend ? Links::kReceive : Links::kSend;
}

}  // namespace

Links::Links(std::string id, int size, int rank)
    : id_(std::move(id)), rank_(rank), sockets_(size), missing_(3 * (size - 1)) {
  listener_ = Checked(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket");
  Checked(bind(listener_, Address(id_, rank).get(), sizeof(sockaddr_un)), "bind");
  Checked(listen(listener_, 3 * size), "listen");
}

Links::~Links() {
  close(listener_);
  for (const auto& lanes : sockets_) {
    for (const Socket& socket : lanes) {
      if (socket.descriptor >= 0) close(socket.descriptor);
    }
  }
}

bool Links::TryConnect() {
  if (missing_ == 0) return true;
  for (int peer = 0; peer < rank_; ++peer) {
    for (const Lane lane : {kSend, kReceive, kCollective}) {
      if (sockets_[peer][lane].descriptor < 0 && !TryDial(peer, lane)) return false;
    }
  }
  AcceptCallers();
  return missing_ == 0;
}

bool Links::TryDial(int peer, Lane lane) {
  const int descriptor = Checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  const Introduction introduction{rank_, OtherEnd(lane)};
  if (connect(descriptor, Address(id_, peer).get(), sizeof(sockaddr_un)) < 0 ||
      send(descriptor, &introduction, sizeof(introduction), MSG_NOSIGNAL) < 0) {
    close(descriptor);
    return false;
  }
  sockets_[peer][lane].descriptor = descriptor;
  --missing_;
  return true;
}

void Links::AcceptCallers() {
  for (int descriptor; (descriptor = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
    Introduction caller{};
    if (recv(descriptor, &caller, sizeof(caller), MSG_WAITALL) != sizeof(caller)) {
      close(descriptor);
      continue;
    }
    sockets_.at(caller.rank).at(caller.lane).descriptor = descriptor;
    --missing_;
  }
}

bool Links::Greet(int peer, Lane lane) {
  Socket& socket = sockets_[peer][lane];
  if (std::exchange(socket.greeting_sent, true)) return false;
  const char greeting = 0;
  send(socket.descriptor, &greeting, 1, MSG_NOSIGNAL);
  return true;
}

bool Links::IsGreeted(int peer, Lane lane) {
  Socket& socket = sockets_[peer][lane];
  if (char greeting = 0; !socket.greeting_received) {
    socket.greeting_received = recv(socket.descriptor, &greeting, 1, MSG_DONTWAIT) == 1;
  }
  return socket.greeting_received;
}

void Links::Write(int peer, Lane lane, const void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = send(sockets_[peer][lane].descriptor,
                               static_cast<const char*>(data) + done, bytes - done, MSG_NOSIGNAL);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) HangUntilAborted();
    done += count;
  }
}

void Links::Read(int peer, Lane lane, void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count =
        recv(sockets_[peer][lane].descriptor, static_cast<char*>(data) + done, bytes - done, 0);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) HangUntilAborted();
    done += count;
  }
}

void Links::HangUntilAborted() {
  aborted_.wait(false);
  throw Aborted();
}

void Links::Abort() {
  aborted_ = true;
  aborted_.notify_all();
  for (const auto& lanes : sockets_) {
    for (const Socket& socket : lanes) {
      if (socket.descriptor >= 0) shutdown(socket.descriptor, SHUT_RDWR);
    }
  }
}

}  // namespace ppc::nccl_double
