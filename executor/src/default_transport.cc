#include <fmt/format.h>

#include <stdexcept>

#include "ppc/executor/transport.h"

#ifdef PPC_WITH_NCCL
#include "nccl/nccl_transport.h"
#endif

namespace ppc {

std::unique_ptr<Transport> MakeDefaultTransport(const TransportContext& context) {
  if (context.device.is_cpu()) return MakeCpuTransport(context);
#ifdef PPC_WITH_NCCL
  if (context.device.is_cuda()) return MakeNcclTransport(context);
#endif
  throw std::invalid_argument(
      fmt::format("this build has no transport for the device `{}`; use the CPU, or build against "
                  "CUDA and NCCL (docs/gpu.md)",
                  context.device.str()));
}

}  // namespace ppc
