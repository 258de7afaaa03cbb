// Reading the launcher's environment, and where a job listens.
#include "../../executor/src/launch/launch.h"

#include <netdb.h>
#include <sys/socket.h>

#include <map>
#include <set>

#include "../../executor/src/launch/socket.h"
#include "precompiled.h"
#include "trial.h"

namespace ppc {
namespace {

Launch Read(const std::map<std::string, std::string>& variables) {
  return ReadLaunch([&](const std::string& name) -> std::optional<std::string> {
    return variables.contains(name) ? std::optional(variables.at(name)) : std::nullopt;
  });
}

TEST_CASE("torchrun's variables come first, and its agent hosts the store") {
  const Launch launch = Read({{"RANK", "5"},
                              {"WORLD_SIZE", "8"},
                              {"LOCAL_RANK", "1"},
                              {"MASTER_ADDR", "head"},
                              {"MASTER_PORT", "1234"},
                              {"TORCHELASTIC_USE_AGENT_STORE", "True"},
                              {"SLURM_PROCID", "1"},
                              {"SLURM_NTASKS", "2"}});
  CHECK(std::tuple(launch.rank, launch.world, launch.local_rank) == std::tuple(5, 8, 1));
  CHECK(launch.address == "head");
  CHECK(launch.port == 1234);
  CHECK(launch.launcher_hosts_store);
}

TEST_CASE("Open MPI's variables come before Slurm's") {
  const Launch launch = Read({{"OMPI_COMM_WORLD_RANK", "3"},
                              {"OMPI_COMM_WORLD_SIZE", "4"},
                              {"OMPI_COMM_WORLD_LOCAL_RANK", "0"},
                              {"MASTER_ADDR", "head"},
                              {"SLURM_PROCID", "0"},
                              {"SLURM_NTASKS", "1"}});
  CHECK(std::tuple(launch.rank, launch.world, launch.local_rank) == std::tuple(3, 4, 0));
  CHECK(launch.port == 29500);
  CHECK_FALSE(launch.launcher_hosts_store);
}

TEST_CASE("under Slurm the store is on the step's first host") {
  const auto address = [](const char* nodes) {
    return Read({{"SLURM_PROCID", "2"},
                 {"SLURM_NTASKS", "4"},
                 {"SLURM_LOCALID", "0"},
                 {"SLURM_STEP_NODELIST", nodes}})
        .address;
  };
  CHECK(address("gpu[03-06,09],cpu1") == "gpu03");
  CHECK(address("a-1,a-2") == "a-1");
  CHECK(address("rack[2,4]-node[7-9]-ib") == "rack2-node7-ib");
}

TEST_CASE("a world of one is never assumed, and bad variables are named") {
  using doctest::Contains;
  CHECK_THROWS_WITH_AS(Read({}), Contains("no launcher started this process"), Error);
  CHECK_THROWS_WITH_AS(Read({{"RANK", "0"}}), Contains("WORLD_SIZE is not set"), Error);
  CHECK_THROWS_WITH_AS(Read({{"RANK", "2"}, {"WORLD_SIZE", "2"}}), Contains("RANK is `2`"), Error);
  CHECK_THROWS_WITH_AS(Read({{"RANK", "0"}, {"WORLD_SIZE", "2x"}}), Contains("is `2x`"), Error);
  CHECK_THROWS_WITH_AS(Read({{"RANK", "0"}, {"WORLD_SIZE", "2"}}), Contains("MASTER_ADDR"), Error);
  CHECK(Read({{"RANK", "0"}, {"WORLD_SIZE", "1"}}).world == 1);
}

TEST_CASE("a store listens on the one address that all nodes use, where that can be told") {
  const auto address = [](const char* host, std::vector<std::string> addresses, bool one_node) {
    return runtime::ListeningAddress(host, addresses, one_node).value_or("all");
  };
  CHECK(address("192.0.2.1", {"192.0.2.1"}, false) == "192.0.2.1");
  CHECK(address("0:0::1", runtime::AddressesOf("0:0::1"), false) == "::1");
  CHECK(address("localhost", runtime::AddressesOf("localhost"), false) == "127.0.0.1");
  CHECK(address("head", {"2001:db8::1"}, false) == "2001:db8::1");
  CHECK(address("head", {"127.0.1.1"}, true) == "127.0.1.1");
  CHECK(address("head", {"127.0.1.1"}, false) == "all");
  CHECK(address("head", {"192.0.2.1", "198.51.100.1"}, false) == "all");
}

std::set<std::string> ListeningAddresses() {
  std::set<std::string> addresses;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t size = sizeof listens;
    if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || listens == 0) {
      continue;
    }
    sockaddr_storage storage{};
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    size = sizeof storage;
    char host[NI_MAXHOST] = {};
    getsockname(descriptor, address, &size);
    getnameinfo(address, size, host, sizeof host, nullptr, 0, NI_NUMERICHOST);
    if (storage.ss_family != AF_UNIX) addresses.insert(host);
  }
  return addresses;
}

TEST_CASE("a job on loopback listens nowhere else") {
  const VerifiedPlan plan = test::PlanFor({});
  for (const std::string host : {"127.0.0.2", "::1"}) {
    const int port = runtime::Socket::Listen(host, 0).port();
    if (port == 0) continue;  // IPv6 may be turned off.
    test::CheckAllPassed(test::RunRanks(2, [&](test::Rank rank) {
      unsetenv("GLOO_SOCKET_IFNAME");
      const int own = rank.rendezvous.rank;
      rank.rendezvous = Connect({own, 2, own, host, port}, std::chrono::seconds(60));
      test::Trial trial(rank, {}, plan);
      trial.ExpectStepMatches(test::FullBatches({}));
      const std::set<std::string> addresses = ListeningAddresses();
      test::Expect(own != 0 || addresses.contains(host));
      for (const std::string& each : addresses) test::Expect(runtime::IsLoopback(each), each);
      test::Expect(ProcessEnvironment("GLOO_SOCKET_IFNAME") == "lo");
    }));
  }
}

TEST_CASE("a device is chosen by name") {
  CHECK(ChooseDevice("cpu", 3).is_cpu());
  CHECK_THROWS_WITH_AS(ChooseDevice("gpu", 0), doctest::Contains("`gpu` is not a device"), Error);
  CHECK_THROWS_WITH_AS(ChooseDevice("cuda:-1", 0), doctest::Contains("is not a device"), Error);
}

}  // namespace
}  // namespace ppc
