#include <fmt/format.h>

#include <stdexcept>

#include "ppc/executor/transport.h"

#ifdef PPC_WITH_NCCL
#include "transport/nccl/nccl_transport.h"
#endif

namespace ppc {

std::unique_ptr<Transport> MakeDefaultTransport(const TransportContext& context) {
  if (context.device.is_cpu()) return MakeCpuTransport(context);
#ifdef PPC_WITH_NCCL
  if (context.device.is_cuda()) return MakeNcclTransport(context);
#endif
  throw std::invalid_argument(
      fmt::format("this build of ppc has no transport for the device `{}`; build it against CUDA "
                  "and NCCL (docs/gpu.md), or, to run on the CPU, pass device=\"cpu\"",
                  context.device.str()));
}

}  // namespace ppc
