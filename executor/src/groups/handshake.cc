#include "groups/handshake.h"

#include <c10/util/env.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <sstream>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace ppc::runtime {
namespace {

using Cause = RunError::Cause;
using namespace std::chrono_literals;

constexpr const char* kTickets = "ppc/tickets";
constexpr const char* kOffer = "ppc/offer";  // the last ticket that it holds for, and a prefix

std::string HostName() {
  char name[256] = {};
  gethostname(name, sizeof name - 1);
  return name;
}

// Other machines can reach this one at the address from which it reaches the store.
std::optional<std::string> OwnAddress(c10::intrusive_ptr<c10d::Store> store) {
  while (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get())) {
    store = prefixed->getUnderlyingStore();
  }
  const auto* tcp = dynamic_cast<const c10d::TCPStore*>(store.get());
  return tcp != nullptr ? AddressFacing(tcp->getHost()) : std::nullopt;
}

// Of those with the most ranks, the one that the lowest rank has.
std::string Commonest(const std::vector<std::string>& values) {
  std::map<std::string, int> counts;
  for (const std::string& value : values) ++counts[value];
  return *std::ranges::max_element(values, {}, [&](const auto& value) { return counts[value]; });
}

std::string ClaimKey(const std::string& prefix, int rank) {
  return fmt::format("{}/claimed/{}", prefix, rank);
}

[[noreturn]] void Stop(Cause cause, std::optional<int> culprit, const std::string& message,
                       const std::string& help) {
  Diagnostics diagnostics;
  Diagnostic& diagnostic = diagnostics.Error(Code::kRunFailed, message).Help(help);
  if (culprit) diagnostic.With({{"rank", *culprit}});
  throw RunError(std::move(diagnostics), cause, culprit);
}

std::optional<std::string> TakeOffer(c10d::Store& store, int rank, int64_t ticket) {
  if (!store.check({kOffer})) return std::nullopt;
  int64_t last_ticket = 0;
  std::string prefix;
  std::istringstream(store.get_to_str(kOffer)) >> last_ticket >> prefix;
  // One that this rank has claimed before is an earlier executor's, which waits for other ranks.
  if (last_ticket < ticket || store.add(ClaimKey(prefix, rank), 1) > 1) return std::nullopt;
  return prefix;
}

// There is no watchdog yet, since that needs the prefix.
std::string AwaitOffer(c10d::Store& store, int rank, std::chrono::milliseconds timeout,
                       const std::function<bool()>& interrupted) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  const int64_t ticket = store.add(kTickets, 1);
  for (auto pause = 500us;; pause = std::min(pause + pause / 4, 100'000us)) {
    if (std::optional<std::string> prefix = TakeOffer(store, rank, ticket)) return *prefix;
    if (interrupted && interrupted()) {
      Stop(Cause::kInterrupted, rank,
           fmt::format("rank {} was interrupted while it waited for rank 0", rank), "");
    }
    if (std::chrono::steady_clock::now() > deadline) {
      Stop(Cause::kTimeout, 0, "rank 0 does not answer: it is frozen, dead or was never started",
           "if the job is only slow, raise the timeout");
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace

std::string ClaimPrefix(const Rendezvous& rendezvous, std::chrono::milliseconds timeout,
                        const std::function<bool()>& interrupted) {
  c10d::Store& store = *rendezvous.store;
  try {
    if (rendezvous.rank != 0) return AwaitOffer(store, rendezvous.rank, timeout, interrupted);
    return fmt::format("ppc/{}", store.add("ppc/executors", 1));
  } catch (const c10::Error&) {
    const std::optional<int> host = rendezvous.store_host;
    Stop(Cause::kRankLost, host,
         fmt::format(
             "{} is gone: its process was killed, crashed or exited",
             host ? fmt::format("rank {}, which hosts the store,", *host) : "the launcher's store"),
         "look at its output");
  }
}

void Handshake::Admit(c10d::Store& store, const std::string& prefix) {
  if (rendezvous_.rank != 0) return;
  const std::function<bool()> stopping = watchdog_.StopSignal();
  for (int rank = 1; rank < rendezvous_.world; ++rank) {
    watchdog_.Await({&rank, 1}, [&] {
      for (auto pause = 500us; !store.check({ClaimKey(prefix, rank)});
           pause = std::min(pause + pause / 4, 20'000us)) {
        if (stopping()) throw std::runtime_error("the job has stopped");
        store.set(kOffer, fmt::format("{} {}", store.add(kTickets, 0), prefix));
        std::this_thread::sleep_for(pause);
      }
    });
  }
}

void Handshake::ComparePlans(const std::string& digest) {
  Put("plan", fmt::format("plan {} in a world of {}", digest, rendezvous_.world));
  if (rendezvous_.rank != 0) {
    Get("agreed", 0);
    return;
  }
  std::vector<std::string> plans(rendezvous_.world);
  for (int rank = 0; rank < rendezvous_.world; ++rank) plans[rank] = Get("plan", rank);
  const std::string usual = Commonest(plans);
  std::vector<int> odd;
  std::vector<int> others;
  for (int rank = 0; rank < rendezvous_.world; ++rank) {
    (plans[rank] == usual ? others : odd).push_back(rank);
  }
  if (!odd.empty()) {
    watchdog_.Accuse(odd[0],
                     fmt::format("rank {} loaded another plan\nrank {}: {}\n{}: {}\n"
                                 "compile once, and give that file to every rank",
                                 odd[0], odd[0], plans[odd[0]], DescribeRanks(others), usual));
  }
  Put("agreed", "yes");
}

bool Handshake::ConnectToNextRank() {
  const std::optional<std::string> own_address = OwnAddress(rendezvous_.store);
  if (own_address && IsLoopback(*own_address)) {
    watchdog_.Guard([&] { rendezvous_.store->add("on-loopback", 1); });
  }
  if (rendezvous_.world == 1) return true;
  // Nothing is ever accepted or sent: the kernel completes the connection, and resets it when the
  // listening process ends.
  Socket own_end = own_address ? Socket::Listen(*own_address, 0) : Socket();
  Put("listener", fmt::format("{} {} {}", own_end.port(), own_address.value_or("-"), HostName()));

  const int neighbour = (rendezvous_.rank + 1) % rendezvous_.world;
  std::istringstream in(Get("listener", neighbour));
  int port = 0;
  std::string address;
  std::string host;
  in >> port >> address >> host;
  const bool reachable = port != 0 && (!IsLoopback(address) || host == HostName());
  Socket to_neighbour =
      reachable ? Socket::Connect(address, port, std::chrono::seconds(5)) : Socket();
  // A store without addresses, as among the threads of one process, is no cause for a warning.
  const bool tied = to_neighbour.valid() || !own_address;
  watchdog_.Watch(neighbour, std::move(to_neighbour), std::move(own_end));
  return tied;
}

void Handshake::CompareLayout(const std::string& what, std::span<const int> ranks,
                              const std::vector<std::string>& lines) {
  if (ranks.size() < 2) return;
  const std::string mine = fmt::format("{}\nnothing more", fmt::join(lines, "\n"));
  if (ranks[0] == rendezvous_.rank) return Put("layout/" + what, mine);
  std::istringstream here(mine);
  std::istringstream there(Get("layout/" + what, ranks[0]));
  std::string own;
  std::string theirs;
  for (int i = 0; std::getline(here, own) && std::getline(there, theirs); ++i) {
    if (own == theirs) continue;
    throw Error(Code::kCollectiveMismatch,
                fmt::format("parameter {} of {} differs: rank {} has {}, but rank {} has {}", i,
                            what, rendezvous_.rank, own, ranks[0], theirs),
                "list the same parameters in the same order, and use the same options, on every "
                "rank that shares them");
  }
}

void Handshake::AwaitAll() {
  std::vector<int> others(rendezvous_.world);
  std::iota(others.begin(), others.end(), 0);
  std::erase(others, rendezvous_.rank);
  watchdog_.Await(others, [&] {
    c10d::Store& store = *rendezvous_.store;
    if (store.add("ready", 1) == rendezvous_.world) store.set("all-ready", std::string("yes"));
    store.wait({"all-ready"});
  });
}

void Handshake::ConfineToLoopback() {
  const int64_t ranks = watchdog_.Guard([&] { return rendezvous_.store->add("on-loopback", 0); });
  if (ranks < rendezvous_.world) return;
  for (const char* name : {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}) {
    c10::utils::set_env(name, "lo", /*overwrite=*/false);
  }
}

void Handshake::Put(const std::string& topic, const std::string& value) {
  watchdog_.Guard(
      [&] { rendezvous_.store->set(fmt::format("{}/{}", topic, rendezvous_.rank), value); });
}

std::string Handshake::Get(const std::string& topic, int rank) {
  return watchdog_.Await(
      {&rank, 1}, [&] { return rendezvous_.store->get_to_str(fmt::format("{}/{}", topic, rank)); });
}

}  // namespace ppc::runtime
