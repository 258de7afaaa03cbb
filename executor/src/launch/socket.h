// The little that the executor needs of TCP, beside the store and the transports.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace ppc::runtime {

class Socket {
 public:
  Socket() = default;
  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept : descriptor_(other.Release()) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket();

  // These give an invalid socket on failure, and leave the reason in errno. Port 0 is any.
  static Socket Listen(const std::string& address, int port);
  static Socket Connect(const std::string& address, int port, std::chrono::milliseconds patience);

  bool valid() const { return descriptor_ >= 0; }
  int Release() { return std::exchange(descriptor_, -1); }
  int port() const;
  // Whether the other end is gone, for a connection on which nothing is ever sent.
  bool Broken() const;

 private:
  int descriptor_ = -1;
};

// The IPv4 addresses of `host`, or else its IPv6 ones. A client of the store tries both kinds.
std::vector<std::string> AddressesOf(const std::string& host);

// This machine's numeric address on the route to `host`. No packet is sent.
std::optional<std::string> AddressFacing(const std::string& host);

bool IsLoopback(const std::string& numeric_address);

}  // namespace ppc::runtime
