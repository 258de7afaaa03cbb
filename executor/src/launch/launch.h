// The rules behind Connect and ChooseDevice, apart from the machine that they look at. Python's
// _store.py and _devices.py have the same.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "ppc/executor/launch.h"

namespace ppc::runtime {

// In a rank that RunLocalRanks started, the number of them. They all see the same GPUs.
inline int forked_ranks = 0;

// Where the store of a job listens, given what `host` resolves to. Nothing where other nodes may
// know this one by an address that cannot be told from here.
std::optional<std::string> ListeningAddress(const std::string& host,
                                            std::span<const std::string> addresses, bool one_node);

struct Machine {
  int visible_gpus = 0;
  std::filesystem::path root = "/";
  Environment environment = ProcessEnvironment;
};

at::Device ChooseDeviceOn(const Machine& machine, const std::string& name, int local_rank);

}  // namespace ppc::runtime
