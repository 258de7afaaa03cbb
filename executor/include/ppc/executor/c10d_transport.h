// The transport on any c10d::Backend.
#pragma once

#include <functional>
#include <memory>

#include "ppc/executor/transport.h"

namespace c10d {
class Backend;
}  // namespace c10d

namespace ppc {

// Makes the backend of one communicator. `rank` and `size` count within it.
using BackendFactory = std::function<c10::intrusive_ptr<c10d::Backend>(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size)>;

std::unique_ptr<Transport> MakeC10dTransport(const TransportContext& context,
                                             BackendFactory make_backend);

}  // namespace ppc
