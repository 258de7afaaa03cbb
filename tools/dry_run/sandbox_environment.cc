#include "dry_run/sandbox_environment.h"

#include <fmt/format.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "dry_run/sandbox_system.h"
#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {
namespace {

constexpr std::pair<const char*, const char*> kVariables[] = {
    {"PPC_DRY_RUN", "/.ppc"},
    {"PYTHONUNBUFFERED", "1"},
    // TorchScript would run operators out of Python's sight.
    {"PYTORCH_JIT", "0"},
    // All the ranks share this machine's cores.
    {"OMP_NUM_THREADS", "1"},
    {"MKL_NUM_THREADS", "1"},
    {"OPENBLAS_NUM_THREADS", "1"},
    {"NUMEXPR_NUM_THREADS", "1"},
    {"RAYON_NUM_THREADS", "1"},
    {"TOKENIZERS_PARALLELISM", "false"},
    // Hubs and trackers cannot be reached. Unless they know that, they retry for minutes.
    {"HF_HUB_OFFLINE", "1"},
    {"HF_DATASETS_OFFLINE", "1"},
    {"HF_EVALUATE_OFFLINE", "1"},
    {"TRANSFORMERS_OFFLINE", "1"},
    {"HF_HUB_DISABLE_TELEMETRY", "1"},
    {"DO_NOT_TRACK", "1"},
    {"WANDB_MODE", "disabled"},
    {"WANDB_ERROR_REPORTING", "false"},
    {"COMET_START_ONLINE", "0"},
    {"COMET_OFFLINE_DIRECTORY", "/tmp/ppc-comet"},
    {"NEPTUNE_MODE", "offline"},
    {"CLEARML_OFFLINE_MODE", "1"},
    {"SWANLAB_MODE", "disabled"},
    {"MLFLOW_TRACKING_URI", "file:///tmp/ppc-mlflow"},
    {"MLFLOW_ALLOW_FILE_STORE", "true"},
    {"MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0"},
    {"AWS_EC2_METADATA_DISABLED", "true"},
};

constexpr rlim_t kLeastAddressSpace = rlim_t{2} << 40;
// Some programs close every possible descriptor, one by one.
constexpr rlim_t kEnoughFiles = 65536;

// What root needs to use its files and processes as it does outside.
constexpr uint32_t kKeptCapabilities = 1 << CAP_CHOWN | 1 << CAP_DAC_OVERRIDE | 1 << CAP_FOWNER |
                                       1 << CAP_FSETID | 1 << CAP_KILL | 1 << CAP_SETGID |
                                       1 << CAP_SETUID | 1 << CAP_NET_BIND_SERVICE;

void Prepend(const char* name, const std::string& folder, const std::string& otherwise) {
  const char* const old = std::getenv(name);
  setenv(name, (old == nullptr || *old == '\0' ? folder + otherwise : folder + ":" + old).c_str(),
         1);
}

void RaiseSoftLimit(int resource, rlim_t wanted) {
  rlimit limit{};
  getrlimit(resource, &limit);
  limit.rlim_cur = std::clamp(wanted, limit.rlim_cur, limit.rlim_max);
  setrlimit(resource, &limit);
}

}  // namespace

void RequireAddressSpace() {
  if (TextOf("/proc/sys/vm/overcommit_memory").starts_with('2')) {
    throw Error(Code::kBadInput,
                "vm.overcommit_memory is 2, so the job's tensors would count as real memory",
                "use a machine where it is 0 or 1, or run `sysctl vm.overcommit_memory=0` as root");
  }
  for (const auto& [resource, flag] : {std::pair{RLIMIT_AS, 'v'}, {RLIMIT_DATA, 'd'}}) {
    rlimit limit{};
    getrlimit(resource, &limit);
    if (limit.rlim_max >= kLeastAddressSpace) continue;
    throw Error(Code::kBadInput,
                fmt::format("`ulimit -{}` allows a process {}, and the job's tensors need address "
                            "space for their full size",
                            flag, ByteSize(static_cast<int64_t>(limit.rlim_max))),
                fmt::format("run it where `ulimit -H -{}` is unlimited", flag));
  }
}

void SetJobVariables() {
  for (const auto& [name, value] : kVariables) setenv(name, value, 1);
  Prepend("PYTHONPATH", "/.ppc/python", "");
  Prepend("PATH", "/.ppc/bin", ":/usr/local/bin:/usr/bin:/bin");
}

void SetJobLimits() {
  // Or a write to one element of a hollow tensor would cost 2 MiB.
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  // A limit of 0 does not hold for a dump that is piped to the machine's collector. One of 1 does.
  rlimit core{};
  getrlimit(RLIMIT_CORE, &core);
  core.rlim_cur = core.rlim_max = std::min<rlim_t>(core.rlim_max, 1);
  setrlimit(RLIMIT_CORE, &core);
  RaiseSoftLimit(RLIMIT_NOFILE, kEnoughFiles);
  RaiseSoftLimit(RLIMIT_AS, RLIM_INFINITY);
  RaiseSoftLimit(RLIMIT_DATA, RLIM_INFINITY);
  // If memory runs out, the job goes before anything else on the machine.
  std::ofstream("/proc/self/oom_score_adj") << 1000;
}

void DropPrivileges() {
  for (int capability = 0; prctl(PR_CAPBSET_READ, capability, 0, 0, 0) >= 0; ++capability) {
    if (capability < 32 && (kKeptCapabilities >> capability & 1) != 0) continue;
    RequireStep(prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0, "drop a capability");
  }
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  __user_cap_data_struct sets[2]{};
  RequireStep(syscall(SYS_capget, &header, sets) == 0, "read the capabilities");
  const uint32_t kept = sets[0].permitted & kKeptCapabilities;
  sets[0] = {.effective = kept, .permitted = kept};
  sets[1] = {};
  RequireStep(syscall(SYS_capset, &header, sets) == 0, "drop the capabilities");
  RequireStep(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0, "forbid new privileges");
  // This process has real files open, which /proc/1 would show to the job.
  RequireStep(prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) == 0, "hide the first process");
}

}  // namespace ppc::tools
