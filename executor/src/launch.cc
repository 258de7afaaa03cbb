#include "ppc/executor/launch.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <fmt/format.h>

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"
#include "socket.h"

namespace ppc {

using runtime::IsLoopback;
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

// TCPStore listens on every interface. A job that names the loopback address stays on that.
std::optional<int> StoreSocket(const Launch& launch) {
  if (launch.store_socket) return launch.store_socket;
  if (launch.address != "localhost" && !IsLoopback(launch.address)) return std::nullopt;
  Socket socket = Socket::Listen(launch.address, launch.port);
  if (!socket.valid()) throw std::runtime_error(std::strerror(errno));
  return socket.Release();
}

}  // namespace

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

at::Device ChooseDevice(const std::string& name, int local_rank) {
  if (name == "cpu") return at::kCPU;
  const std::optional<int> index =
      name.starts_with("cuda:") ? ParseInt(name.substr(5)) : std::nullopt;
  if (name != "auto" && name != "cuda" && index.value_or(-1) < 0) {
    throw Error(Code::kBadInput, fmt::format("{} is not a device", Quoted(name)),
                "write auto, cpu, cuda or cuda:N");
  }
  const at::CUDAHooksInterface& cuda = at::detail::getCUDAHooks();
  const int count = cuda.hasCUDA() ? cuda.deviceCount() : 0;
  if (name == "auto" && count == 0) return at::kCPU;
  // A launcher may show each rank only its own GPU.
  const int chosen = index.value_or(count == 1 ? 0 : local_rank);
  if (chosen >= count) {
    throw Error(Code::kBadInput,
                fmt::format("local rank {} needs GPU {}, but this process sees {}", local_rank,
                            chosen, Count(count, "GPU")),
                "choose the device `cpu`; a GPU needs a CUDA build of PyTorch (docs/gpu.md)");
  }
  return {at::kCUDA, static_cast<at::DeviceIndex>(chosen)};
}

}  // namespace ppc
