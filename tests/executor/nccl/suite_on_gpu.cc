// The executor's tests on CUDA tensors and real NCCL, with a process for each rank.
#define DOCTEST_CONFIG_IMPLEMENT
#define DOCTEST_CONFIG_NO_POSIX_SIGNALS
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/ones.h>
#include <unistd.h>

#include <cstdlib>

#include "executor/ranks.h"

// LibTorch has a macro of this name too.
#undef CHECK
#include <doctest/doctest.h>

namespace ppc::test {
namespace {

constexpr int kSkipped = 77;

// In a child, since a process that has touched CUDA cannot fork ranks that use it.
int CountGpus() {
  const auto count = [](const Launch&) {
    const at::CUDAHooksInterface& cuda = at::detail::getCUDAHooks();
    return cuda.hasCUDA() ? static_cast<int>(cuda.deviceCount()) : 0;
  };
  static const int kCount = RunLocalRanks(1, count).front().status;
  return kCount;
}

// NCCL refuses two ranks on one GPU of a host, so each rank poses as a host of its own.
void PoseAsOwnHost(int rank) {
  setenv("NCCL_HOSTID", fmt::format("ppc-{}-{}", getppid(), rank).c_str(), /*overwrite=*/1);
  setenv("NCCL_NET", "Socket", /*overwrite=*/1);
  setenv("NCCL_IB_DISABLE", "1", /*overwrite=*/1);
  setenv("NCCL_MNNVL_ENABLE", "0", /*overwrite=*/1);
  setenv("NCCL_NVLS_ENABLE", "0", /*overwrite=*/1);
  setenv("NCCL_MAX_CTAS", "2", /*overwrite=*/0);
}

// Loading cuBLAS takes seconds, which the tests with short timeouts would take for a freeze.
void WarmUp(at::Device device) {
  const at::Tensor matrix = at::ones({8, 8}, device).requires_grad_();
  matrix.addmm(matrix, matrix).sum().backward();
}

}  // namespace

Outcomes RunRanks(int world, const RankBody& body) {
  const int gpus = CountGpus();
  return RunAsProcesses(world, [&](Rank rank) {
    if (world > gpus) PoseAsOwnHost(rank.rendezvous.rank);
    setenv("NCCL_RAS_ENABLE", "0", /*overwrite=*/0);  // It would listen on a fixed port.
    rank.options.device = {at::kCUDA, static_cast<at::DeviceIndex>(rank.rendezvous.rank % gpus)};
    WarmUp(rank.options.device);
    body(rank);
  });
}

}  // namespace ppc::test

int main(int argc, char** argv) {
  if (ppc::test::CountGpus() > 0) return doctest::Context(argc, argv).run();
  const bool required = ppc::ProcessEnvironment("PPC_REQUIRE_GPU") == "1";
  fmt::print("{}: LibTorch sees no GPU\n", required ? "failed" : "skipped");
  return required ? 1 : ppc::test::kSkipped;
}
