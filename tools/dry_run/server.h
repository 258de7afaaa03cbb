// Frames over a Unix socket, for many clients on one thread. It never blocks on a client.
#pragma once

#include <sys/resource.h>

#include <cstdint>
#include <deque>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <unordered_map>

namespace ppc::tools {

using Header = nlohmann::json;
using ClientId = uint64_t;  // never used again

// Ready to send. All who get the same reply share one.
using Frame = std::shared_ptr<const std::string>;
Frame MakeFrame(const Header& header, std::string_view payload = {});

// For a client that breaks the protocol.
[[noreturn]] void ThrowMalformed(std::string_view why);

class Server {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void OnFrame(ClientId client, const Header& header, std::string_view payload) = 0;
    virtual void OnClose(ClientId client) = 0;
  };

  Server(const std::filesystem::path& socket, Listener& listener);
  ~Server();
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  // Handles what is ready, or comes within the time. Returns whether there was anything.
  bool Serve(int milliseconds);
  void Send(ClientId id, Frame frame);

 private:
  struct Client {
    int socket = -1;
    std::string input;  // the start of a frame
    std::deque<Frame> output;
    size_t sent = 0;  // of the first frame
    bool congested = false;
  };

  void Watch(int change, int socket, ClientId id, bool for_room);
  void Accept();
  void Receive(ClientId id, Client& client);
  void Flush(ClientId id, Client& client);

  Listener& listener_;
  int poller_ = -1;
  int socket_ = -1;
  rlimit file_limit_{};  // to put back
  ClientId last_id_ = 0;
  std::unordered_map<ClientId, Client> clients_;
  std::string buffer_;
};

}  // namespace ppc::tools
