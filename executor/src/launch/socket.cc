#include "launch/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>

namespace ppc::runtime {
namespace {

using Address = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Address Resolve(const std::string& host, int port, int type) {
  addrinfo hints{};
  hints.ai_socktype = type;
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    errno = EADDRNOTAVAIL;
  }
  return {found, freeaddrinfo};
}

void SetOption(int descriptor, int level, int name, int value) {
  setsockopt(descriptor, level, name, &value, sizeof value);
}

// Probes keep a firewall from dropping the idle connection, and are too patient to end it.
void KeepAlive(int descriptor) {
  SetOption(descriptor, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, 60);
  SetOption(descriptor, IPPROTO_TCP, TCP_KEEPINTVL, 60);
  SetOption(descriptor, IPPROTO_TCP, TCP_KEEPCNT, 120);
}

std::optional<std::pair<std::string, int>> LocalEnd(int descriptor) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  char host[NI_MAXHOST];
  char port[NI_MAXSERV];
  if (getsockname(descriptor, address, &size) != 0 ||
      getnameinfo(address, size, host, sizeof host, port, sizeof port,
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return std::nullopt;
  }
  return std::pair<std::string, int>(host, std::stoi(port));
}

}  // namespace

Socket::~Socket() {
  const int reason = errno;
  if (valid()) close(descriptor_);
  errno = reason;
}

Socket Socket::Listen(const std::string& address, int port) {
  const Address local = Resolve(address, port, SOCK_STREAM);
  if (!local) return {};
  Socket result(socket(local->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  SetOption(result.descriptor_, SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(result.descriptor_, local->ai_addr, local->ai_addrlen) != 0 ||
      listen(result.descriptor_, SOMAXCONN) != 0) {
    return {};
  }
  return result;
}

Socket Socket::Connect(const std::string& address, int port, std::chrono::milliseconds patience) {
  const Address remote = Resolve(address, port, SOCK_STREAM);
  if (!remote) return {};
  Socket result(socket(remote->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  KeepAlive(result.descriptor_);
  if (connect(result.descriptor_, remote->ai_addr, remote->ai_addrlen) != 0 &&
      errno != EINPROGRESS) {
    return {};
  }
  pollfd ready{result.descriptor_, POLLOUT, 0};
  if (poll(&ready, 1, static_cast<int>(patience.count())) != 1 || ready.revents != POLLOUT) {
    errno = ready.revents == 0 ? ETIMEDOUT : ECONNREFUSED;
    return {};
  }
  return result;
}

int Socket::port() const {
  const auto end = LocalEnd(descriptor_);
  return end ? end->second : 0;
}

bool Socket::Broken() const {
  pollfd ready{descriptor_, POLLIN, 0};
  return valid() && poll(&ready, 1, 0) == 1;
}

std::vector<std::string> AddressesOf(const std::string& host) {
  const Address found = Resolve(host, 0, SOCK_STREAM);
  std::vector<std::string> addresses;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* next = found.get(); next != nullptr; next = next->ai_next) {
      char text[NI_MAXHOST];
      if (next->ai_family == family &&
          getnameinfo(next->ai_addr, next->ai_addrlen, text, sizeof text, nullptr, 0,
                      NI_NUMERICHOST) == 0 &&
          std::ranges::find(addresses, text) == addresses.end()) {
        addresses.emplace_back(text);
      }
    }
    if (!addresses.empty()) break;
  }
  return addresses;
}

std::optional<std::string> AddressFacing(const std::string& host) {
  const Address remote = Resolve(host, 1, SOCK_DGRAM);
  for (const addrinfo* next = remote.get(); next != nullptr; next = next->ai_next) {
    const int descriptor = socket(next->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    const Socket closer(descriptor);
    if (connect(descriptor, next->ai_addr, next->ai_addrlen) != 0) continue;
    if (const auto end = LocalEnd(descriptor)) return end->first;
  }
  return std::nullopt;
}

bool IsLoopback(const std::string& numeric_address) {
  return numeric_address.starts_with("127.") || numeric_address == "::1";
}

}  // namespace ppc::runtime
