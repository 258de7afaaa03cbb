// The parts of the extension module ppc._native, which is the executor and needs the very PyTorch
// that it was built with. python/ppc/_native.pyi declares what they add.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ppc/schemas/diagnostic.h"

namespace ppc::python {

namespace py = pybind11;

void BindExecutor(py::module_& module);

// Makes ppc.Error the pending Python exception.
void RaiseInPython(const Error& error, std::optional<int> culprit = std::nullopt);

}  // namespace ppc::python
