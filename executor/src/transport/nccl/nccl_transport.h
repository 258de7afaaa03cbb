// The transport on NCCL and CUDA streams. docs/gpu.md describes it.
#pragma once

#include <cstdint>
#include <memory>

#include "ppc/executor/transport.h"
#include "transport/nccl/vendor_api.h"

namespace ppc {

// On the real libraries. It is defined only in a build with PPC_WITH_NCCL.
std::unique_ptr<Transport> MakeNcclTransport(const TransportContext& context);

// On any implementation of the vendor calls. Each communicator is warmed with collectives of up to
// `warm_up_bytes`.
std::unique_ptr<Transport> MakeNcclTransportOn(std::unique_ptr<nccl::VendorApi> api,
                                               const TransportContext& context,
                                               int64_t warm_up_bytes);

}  // namespace ppc
