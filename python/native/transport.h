// A transport that is written in Python. ppc/_cluster/dry_run.py has the one that is used.
#pragma once

#include "calls.h"

namespace ppc::python {

// `connect(name, ranks)` gives a group. It has the methods of a Communicator, and each of those
// gives a function that waits. The caller keeps `connect` alive.
TransportFactory TransportOf(py::handle connect);

}  // namespace ppc::python
