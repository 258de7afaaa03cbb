#include "launch/launch.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "launch/socket.h"
#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"

namespace ppc {

using runtime::Machine;
using runtime::Socket;

namespace {

struct Launcher {
  const char* rank;
  const char* world;
  const char* local_rank;
};

// Launchers nest, so the innermost comes first.
constexpr Launcher kLaunchers[] = {
    {"RANK", "WORLD_SIZE", "LOCAL_RANK"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
    {"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"},
};

std::optional<int> ParseInt(std::string_view text) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

int ReadInt(const Environment& environment, const std::string& name, int min, int max) {
  const std::optional<std::string> text = environment(name);
  const std::optional<int> value = text ? ParseInt(*text) : std::nullopt;
  if (value && *value >= min && *value <= max) return *value;
  throw Error(
      Code::kBadInput,
      fmt::format("the environment variable {} is {}", name, text ? Quoted(*text) : "not set"),
      fmt::format("set it to a whole number from {} to {}", min, max));
}

// "gpu[03-06,09]-ib,cpu1" gives "gpu03-ib".
std::string FirstHost(std::string_view list) {
  std::string host;
  while (!list.empty() && list[0] != ',') {
    if (list[0] == '[') {
      host += list.substr(1, list.find_first_of("-,]") - 1);
      list.remove_prefix(std::min(list.find(']'), list.size() - 1));
    } else {
      host += list[0];
    }
    list.remove_prefix(1);
  }
  return host;
}

void ReadStoreAddress(const Environment& environment, bool under_srun, Launch& launch) {
  launch.address = environment("MASTER_ADDR").value_or("");
  if (launch.address.empty() && under_srun) {
    launch.address = FirstHost(environment("SLURM_STEP_NODELIST").value_or(""));
  }
  if (launch.address.empty()) {
    if (launch.world == 1) return;
    throw Error(Code::kBadInput, "the environment variable MASTER_ADDR is not set",
                "set it to the host of rank 0, and MASTER_PORT to a free port there");
  }
  launch.port = environment("MASTER_PORT") ? ReadInt(environment, "MASTER_PORT", 1, 65535)
                                           : c10d::TCPStoreOptions::kDefaultPort;
  launch.launcher_hosts_store = environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
}

// How many ranks run on this node, where the launcher says.
std::optional<int> LocalWorld(const Environment& environment) {
  if (runtime::forked_ranks > 0) return runtime::forked_ranks;
  for (const char* name : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"}) {
    if (environment(name)) return ReadInt(environment, name, 1, limits::kWorldSize);
  }
  return std::nullopt;
}

bool IsOneNode(int world) {
  if (const std::optional<int> local = LocalWorld(ProcessEnvironment)) return *local == world;
  return world == 1 || ProcessEnvironment("SLURM_JOB_NUM_NODES") == "1";
}

// Nothing leaves it to TCPStore, which listens on every interface.
std::optional<int> StoreSocket(const Launch& launch) {
  if (launch.store_socket) return launch.store_socket;
  const std::optional<std::string> address = runtime::ListeningAddress(
      launch.address, runtime::AddressesOf(launch.address), IsOneNode(launch.world));
  if (!address) return std::nullopt;
  Socket socket = Socket::Listen(*address, launch.port);
  if (socket.valid()) return socket.Release();
  // An address that is not this machine's is forwarded to it, as by NAT.
  if (errno == EADDRNOTAVAIL) return std::nullopt;
  throw std::runtime_error(std::strerror(errno));
}

std::string FirstWord(const std::filesystem::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

// The bus shows one without a driver; a sandbox or WSL shows only the driver's files.
bool HasGpu(const std::filesystem::path& root) {
  using Entry = std::filesystem::directory_entry;
  std::error_code ignored;
  const auto any_in = [&](const char* folder, const auto& is_gpu) {
    return std::ranges::any_of(std::filesystem::directory_iterator(root / folder, ignored), is_gpu);
  };
  const auto is_device_file = [](const Entry& entry) {
    const std::string name = entry.path().filename();
    return name.starts_with("nvidia") && ParseInt(name.substr(6)).has_value();
  };
  const auto is_on_bus = [](const Entry& entry) {
    return FirstWord(entry.path() / "vendor") == "0x10de" &&
           FirstWord(entry.path() / "class").starts_with("0x03");
  };
  return any_in("dev", is_device_file) || any_in("sys/bus/pci/devices", is_on_bus) ||
         std::filesystem::exists(root / "usr/lib/wsl/lib/libcuda.so.1", ignored);
}

void RefuseUnusableGpu(const Machine& machine) {
  const std::optional<std::string> visible = machine.environment("CUDA_VISIBLE_DEVICES");
  if (visible == "" || visible == "-1" || !HasGpu(machine.root)) return;
  throw Error(Code::kBadInput, "this machine has an NVIDIA GPU, but this process cannot use it",
              "build against a CUDA build of PyTorch (docs/gpu.md), and check nvidia-smi and "
              "CUDA_VISIBLE_DEVICES; or, to run on the CPU, choose the device `cpu`");
}

// Slurm calls each task's own GPU 0. From anyone else, a 0 on a later rank is shared.
bool SeesOnlyItsOwnGpu(const Machine& machine, int local_rank) {
  const std::optional<std::string> visible = machine.environment("CUDA_VISIBLE_DEVICES");
  if (!visible || machine.visible_gpus != 1 || runtime::forked_ranks > 0) return false;
  return visible != "0" || local_rank == 0 ||
         machine.environment("SLURM_LOCALID") == std::to_string(local_rank);
}

int OwnGpu(const Machine& machine, int local_rank) {
  if (SeesOnlyItsOwnGpu(machine, local_rank)) return 0;
  const int ranks = std::max(local_rank + 1, LocalWorld(machine.environment).value_or(0));
  if (machine.visible_gpus == 0 || ranks <= machine.visible_gpus) return local_rank;
  throw Error(Code::kBadInput,
              fmt::format("{} ranks run on this node, but they see {}", ranks,
                          Count(machine.visible_gpus, "GPU")),
              "each needs its own, so start fewer; or, to run on the CPU, choose the device `cpu`");
}

}  // namespace

std::optional<std::string> runtime::ListeningAddress(const std::string& host,
                                                     std::span<const std::string> addresses,
                                                     bool one_node) {
  if (addresses.empty()) return std::nullopt;
  const bool is_numeric = host.find(':') != std::string::npos || host == addresses[0];
  if (one_node || is_numeric || host.substr(0, host.find('.')) == "localhost") return addresses[0];
  // Debian gives a machine's own name 127.0.1.1, which is not what the others resolve it to.
  if (addresses.size() > 1 || IsLoopback(addresses[0])) return std::nullopt;
  return addresses[0];
}

std::optional<std::string> ProcessEnvironment(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr) return std::nullopt;
  return value;
}

Launch ReadLaunch(const Environment& environment) {
  for (const Launcher& launcher : kLaunchers) {
    if (!environment(launcher.rank)) continue;
    Launch launch;
    launch.world = ReadInt(environment, launcher.world, 1, limits::kWorldSize);
    launch.rank = ReadInt(environment, launcher.rank, 0, launch.world - 1);
    launch.local_rank = environment(launcher.local_rank)
                            ? ReadInt(environment, launcher.local_rank, 0, launch.world - 1)
                            : launch.rank;
    ReadStoreAddress(environment, &launcher == std::end(kLaunchers) - 1, launch);
    return launch;
  }
  throw Error(Code::kBadInput, "no launcher started this process, so its rank is unknown",
              "start it with torchrun --no-python, srun or mpirun, or set RANK, WORLD_SIZE, "
              "MASTER_ADDR and MASTER_PORT");
}

Rendezvous Connect(const Launch& launch, std::chrono::milliseconds timeout) {
  // It lets each group have a stream. NCCL reads it once, and no rank can have used NCCL yet.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
  if (launch.address.empty()) return {c10::make_intrusive<c10d::HashStore>(), 0, launch.world};
  c10d::TCPStoreOptions options;
  options.port = launch.port;
  options.isServer = launch.rank == 0 && !launch.launcher_hosts_store;
  options.waitWorkers = false;
  options.timeout = timeout;
  try {
    if (options.isServer) options.masterListenFd = StoreSocket(launch);
    return {c10::make_intrusive<c10d::TCPStore>(launch.address, options), launch.rank, launch.world,
            launch.launcher_hosts_store ? std::nullopt : std::optional<int>(0)};
  } catch (const std::exception& error) {
    const std::string_view reason = error.what();
    throw Error(Code::kRunFailed,
                fmt::format("rank {} cannot {} the store at {}:{}: {}", launch.rank,
                            options.isServer ? "serve" : "reach", Printable(launch.address),
                            launch.port, reason.substr(0, reason.find('\n'))),
                options.isServer
                    ? "set MASTER_PORT to a free port"
                    : "check that rank 0 has started, and MASTER_ADDR and MASTER_PORT");
  }
}

at::Device runtime::ChooseDeviceOn(const Machine& machine, const std::string& name,
                                   int local_rank) {
  if (name == "cpu") return at::kCPU;
  const std::optional<int> index =
      name.starts_with("cuda:") ? ParseInt(name.substr(5)) : std::nullopt;
  if (name != "auto" && name != "cuda" && index.value_or(-1) < 0) {
    throw Error(Code::kBadInput, fmt::format("{} is not a device", Quoted(name)),
                "write auto, cpu, cuda or cuda:N");
  }
  const int count = machine.visible_gpus;
  if (name == "auto" && count == 0) {
    RefuseUnusableGpu(machine);
    return at::kCPU;
  }
  const int chosen = index ? *index : OwnGpu(machine, local_rank);
  if (chosen >= count) {
    throw Error(Code::kBadInput,
                fmt::format("local rank {} needs GPU {}, but this process sees {}", local_rank,
                            chosen, Count(count, "GPU")),
                "choose the device `cpu`; a GPU needs a CUDA build of PyTorch (docs/gpu.md)");
  }
  return {at::kCUDA, static_cast<at::DeviceIndex>(chosen)};
}

at::Device ChooseDevice(const std::string& name, int local_rank) {
  const at::CUDAHooksInterface& cuda = at::detail::getCUDAHooks();
  const int gpus = name != "cpu" && cuda.hasCUDA() ? cuda.deviceCount() : 0;
  return runtime::ChooseDeviceOn({.visible_gpus = gpus}, name, local_rank);
}

}  // namespace ppc
