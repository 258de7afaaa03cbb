#include "dry_run/server.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstring>

#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {
namespace {

static_assert(std::endian::native == std::endian::little);
struct Lengths {
  uint32_t header;
  uint32_t payload;
};

constexpr ClientId kListening = 0;
constexpr uint32_t kMostHeaderBytes = 16 << 20;
constexpr size_t kBufferBytes = 256 << 10;

int Checked(int result, std::string_view action) {
  if (result >= 0) return result;
  throw Error(
      Code::kBadInput, fmt::format("the dry run cannot {}: {}", action, std::strerror(errno)),
      errno == EMFILE ? "raise the limit on open files, with `ulimit -n`, or run fewer ranks"
                      : "set TMPDIR to a local folder");
}

Header ParseHeader(std::string_view text) {
  Header header = Header::parse(text, nullptr, false);
  if (header.is_discarded()) {
    // Python escapes a byte that is not UTF-8 as half a surrogate pair, which the parser refuses.
    std::string mended(text);
    for (size_t at = 0; (at = mended.find("\\ud", at)) != std::string::npos; ++at) {
      if (at + 6 <= mended.size() && mended[at + 3] >= '8') mended.replace(at, 6, "\\ufffd");
    }
    header = Header::parse(mended, nullptr, false);
  }
  if (!header.is_object()) ThrowMalformed(Quoted(text) + " is not a JSON object");
  return header;
}

}  // namespace

Frame MakeFrame(const Header& header, std::string_view payload) {
  if (payload.size() > UINT32_MAX) {
    throw Error(Code::kUndecided,
                fmt::format("one call carries {} of real values, and a dry run can pass on 4 GiB",
                            ByteSize(std::ssize(payload))),
                "use smaller integer tensors or objects for the dry run");
  }
  const std::string text = header.dump();
  const Lengths lengths{static_cast<uint32_t>(text.size()), static_cast<uint32_t>(payload.size())};
  auto frame = std::make_shared<std::string>();
  frame->reserve(sizeof lengths + text.size() + payload.size());
  frame->append(reinterpret_cast<const char*>(&lengths), sizeof lengths);
  frame->append(text).append(payload);
  return frame;
}

void ThrowMalformed(std::string_view why) {
  throw Error(Code::kInternalError,
              fmt::format("a process of the job sent ppc a malformed message: {}", why),
              "this is a bug in ppc; please report it with the command");
}

Server::Server(const std::filesystem::path& socket, Listener& listener)
    : listener_(listener), buffer_(kBufferBytes, '\0') {
  getrlimit(RLIMIT_NOFILE, &file_limit_);
  poller_ = Checked(epoll_create1(EPOLL_CLOEXEC), "watch sockets");
  socket_ =
      Checked(::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "make a socket");
  // An address holds 107 bytes, which the folder's own path may exceed.
  const int folder =
      Checked(open(socket.parent_path().c_str(), O_PATH | O_CLOEXEC), "open its folder");
  sockaddr_un address{.sun_family = AF_UNIX};
  fmt::format_to_n(address.sun_path, sizeof address.sun_path - 1, "/proc/self/fd/{}/{}", folder,
                   socket.filename().string());
  Checked(bind(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address), "name a socket");
  close(folder);
  Checked(listen(socket_, SOMAXCONN), "listen on a socket");
  Watch(EPOLL_CTL_ADD, socket_, kListening, false);
}

Server::~Server() {
  for (const auto& [id, client] : clients_) close(client.socket);
  close(socket_);
  close(poller_);
  setrlimit(RLIMIT_NOFILE, &file_limit_);
}

void Server::Watch(int change, int socket, ClientId id, bool for_room) {
  epoll_event event{.events = for_room ? EPOLLIN | EPOLLOUT : EPOLLIN, .data = {.u64 = id}};
  Checked(epoll_ctl(poller_, change, socket, &event), "watch a socket");
}

bool Server::Serve(int milliseconds) {
  std::array<epoll_event, 256> events;
  const int ready = epoll_wait(poller_, events.data(), events.size(), milliseconds);
  for (int index = 0; index < ready; ++index) {
    const ClientId id = events[index].data.u64;
    if (id == kListening) {
      Accept();
      continue;
    }
    Client& client = clients_.at(id);
    if ((events[index].events & EPOLLOUT) != 0) Flush(id, client);
    if (events[index].events != EPOLLOUT) Receive(id, client);
  }
  return ready != 0;
}

void Server::Accept() {
  if (last_id_ == kListening) {  // Not earlier, since the job would inherit it.
    const rlimit raised{file_limit_.rlim_max, file_limit_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &raised);
  }
  while (true) {
    const int socket = accept4(socket_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (socket < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)) return;
    Checked(socket, "connect to one more process");
    clients_[++last_id_].socket = socket;
    Watch(EPOLL_CTL_ADD, socket, last_id_, false);
  }
}

void Server::Receive(ClientId id, Client& client) {
  const ssize_t size = recv(client.socket, buffer_.data(), buffer_.size(), 0);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (size <= 0) {
    epoll_ctl(poller_, EPOLL_CTL_DEL, client.socket, nullptr);
    close(client.socket);
    clients_.erase(id);
    return listener_.OnClose(id);
  }
  std::string_view rest(buffer_.data(), size);
  if (!client.input.empty()) rest = client.input.append(rest);
  for (Lengths lengths{}; rest.size() >= sizeof lengths;) {
    std::memcpy(&lengths, rest.data(), sizeof lengths);
    if (lengths.header > kMostHeaderBytes) ThrowMalformed("its header is too long");
    const size_t payload_at = sizeof lengths + lengths.header;
    if (rest.size() < payload_at + lengths.payload) break;
    listener_.OnFrame(id, ParseHeader(rest.substr(sizeof lengths, lengths.header)),
                      rest.substr(payload_at, lengths.payload));
    rest.remove_prefix(payload_at + lengths.payload);
  }
  if (rest.data() != client.input.data()) std::string(rest).swap(client.input);
}

void Server::Send(ClientId id, Frame frame) {
  const auto found = clients_.find(id);
  if (found == clients_.end()) return;
  found->second.output.push_back(std::move(frame));
  if (!found->second.congested) Flush(id, found->second);
}

void Server::Flush(ClientId id, Client& client) {
  while (!client.output.empty()) {
    const std::string_view rest = std::string_view(*client.output.front()).substr(client.sent);
    const ssize_t size = send(client.socket, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) break;
    if (size >= 0 && size < std::ssize(rest)) {
      client.sent += size;
    } else {  // After a failure, the next read finds the client gone.
      client.output.pop_front();
      client.sent = 0;
    }
  }
  if (client.congested == !client.output.empty()) return;
  client.congested = !client.congested;
  Watch(EPOLL_CTL_MOD, client.socket, id, client.congested);
}

}  // namespace ppc::tools
