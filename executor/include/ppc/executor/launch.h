// Finds out which rank this process is, and reaches the others.
#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

namespace ppc {

struct Launch {
  int rank = 0;
  int world = 0;
  int local_rank = 0;
  std::string address;  // of the store; empty only in a world of one
  int port = 0;
  bool launcher_hosts_store = false;  // otherwise rank 0 does
  std::optional<int> store_socket;    // for rank 0: one that already listens on the port
};

using Environment = std::function<std::optional<std::string>(const std::string& name)>;
std::optional<std::string> ProcessEnvironment(const std::string& name);

// Reads the variables of torchrun (or DeepSpeed), Open MPI or Slurm, in that order. Throws
// ppc::Error if no launcher started this process: a world of one is never assumed.
Launch ReadLaunch(const Environment& environment = ProcessEnvironment);

// A trainer that already has a store fills this in itself. Executors may share one.
struct Rendezvous {
  c10::intrusive_ptr<c10d::Store> store;
  int rank = 0;
  int world = 0;
  std::optional<int> store_host = 0;  // the rank whose process serves the store, if any does
};

Rendezvous Connect(const Launch& launch,
                   std::chrono::milliseconds timeout = std::chrono::minutes(10));

// `name` is "cpu", "cuda:N", "cuda" for the GPU of this local rank, or "auto" for that GPU where
// there is one and else the CPU.
at::Device ChooseDevice(const std::string& name, int local_rank);

struct RankExit {
  int status = 0;
  int signal = 0;  // what ended it, or 0 if it exited
  bool ok() const { return status == 0 && signal == 0; }
};

// Forks `count` ranks that talk over the loopback interface, and waits for them. Each exits with
// what `rank_main` returns. Once one has failed, the others are killed after `grace`; they also end
// if the caller does. Call it before any thread is started, so before any tensor is computed.
std::vector<RankExit> RunLocalRanks(int count, const std::function<int(const Launch&)>& rank_main,
                                    std::chrono::milliseconds grace = std::chrono::seconds(10));

}  // namespace ppc
