// What the real CUDA and NCCL libraries can show without a GPU: they link, load and refuse clearly.
#include <cstdlib>

#include "thread_ranks.h"

namespace ppc {
namespace {

using doctest::Contains;

TEST_CASE("a CUDA device gets the NCCL transport, which explains a GPU that is not there") {
  CHECK_THROWS_WITH(MakeDefaultTransport({.device = at::Device("cuda:100")}),
                    Contains("cannot use `cuda:100`: "));
}

TEST_CASE("the NCCL transport refuses CPU tensors") {
  CHECK_THROWS_WITH(MakeNcclTransport({.device = at::kCPU}), Contains("the device is `cpu`"));
}

TEST_CASE("the NCCL transport refuses a setting that would defeat its deadlines") {
  setenv("NCCL_COMM_BLOCKING", "1", /*overwrite=*/1);
  CHECK_THROWS_WITH(MakeNcclTransport({.device = at::kCUDA}), Contains("NCCL_COMM_BLOCKING=1"));
  unsetenv("NCCL_COMM_BLOCKING");
}

}  // namespace
}  // namespace ppc
