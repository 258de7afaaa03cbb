#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <thread>

#include "launch/launch.h"
#include "launch/socket.h"
#include "ppc/schemas/diagnostic.h"

namespace ppc {

using runtime::Socket;

namespace {

using Clock = std::chrono::steady_clock;

void Flush() {
  std::cout.flush();
  std::fflush(nullptr);
}

[[noreturn]] void BecomeRank(const Launch& launch, pid_t parent,
                             const std::function<int(const Launch&)>& rank_main) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  runtime::forked_ranks = launch.world;
  setenv("GLOO_SOCKET_IFNAME", "lo", /*overwrite=*/0);
  setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);
  int status = 1;
  try {
    if (!ProcessEnvironment("OMP_NUM_THREADS")) {
      const int cores = static_cast<int>(std::thread::hardware_concurrency());
      at::set_num_threads(std::max(1, cores / launch.world));
    }
    status = rank_main(launch);
  } catch (const std::exception& error) {
    fmt::print(stderr, "rank {}: {}\n", launch.rank, error.what());
  } catch (...) {
    fmt::print(stderr, "rank {}: an exception of unknown type\n", launch.rank);
  }
  Flush();
  _exit(status);  // The parent's exit handlers are not this process's to run.
}

std::vector<RankExit> Reap(std::vector<pid_t> running, std::chrono::milliseconds grace) {
  std::vector<RankExit> exits(running.size());
  std::optional<Clock::time_point> kill_at;
  for (size_t left = running.size(); left > 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    for (size_t rank = 0; rank < running.size(); ++rank) {
      if (running[rank] == 0) continue;
      if (kill_at && Clock::now() >= *kill_at) kill(running[rank], SIGKILL);
      int status = 0;
      const pid_t ended = waitpid(running[rank], &status, WNOHANG);
      if (ended == 0) continue;
      exits[rank] = ended < 0             ? RankExit{1, 0}
                    : WIFSIGNALED(status) ? RankExit{0, WTERMSIG(status)}
                                          : RankExit{WEXITSTATUS(status), 0};
      if (!exits[rank].ok() && !kill_at) kill_at = Clock::now() + grace;
      running[rank] = 0;
      --left;
    }
  }
  return exits;
}

[[noreturn]] void FailToStart(std::string_view what, int reason) {
  throw Error(Code::kRunFailed, fmt::format("cannot {}: {}", what, std::strerror(reason)));
}

}  // namespace

std::vector<RankExit> RunLocalRanks(int count, const std::function<int(const Launch&)>& rank_main,
                                    std::chrono::milliseconds grace) {
  // Listening before the ranks start leaves no race for the port.
  Socket store = Socket::Listen("127.0.0.1", 0);
  if (!store.valid()) FailToStart("listen on the loopback interface", errno);
  const int port = store.port();
  const pid_t parent = getpid();
  std::vector<pid_t> ranks;
  Flush();
  for (int rank = 0; rank < count; ++rank) {
    const pid_t child = fork();
    if (child == 0) {
      Launch launch{rank, count, rank, "127.0.0.1", port};
      if (rank == 0) launch.store_socket = store.Release();
      BecomeRank(launch, parent, rank_main);
    }
    if (child < 0) {
      const int reason = errno;
      for (const pid_t started : ranks) kill(started, SIGKILL);
      Reap(ranks, {});
      FailToStart(fmt::format("start rank {}", rank), reason);
    }
    store = Socket();  // Only rank 0 keeps it.
    ranks.push_back(child);
  }
  return Reap(std::move(ranks), grace);
}

}  // namespace ppc
