// What the bindings of the executor share: tensors, and calls that release the GIL.
#pragma once

#include <exception>

#include "bindings.h"
#include "interrupt.h"
#include "ppc/executor/executor.h"

namespace ppc::python {

py::object Wrap(const at::Tensor& tensor);
py::list Wrap(const Tensors& tensors);
at::Tensor Unwrap(py::handle object);
Tensors UnwrapAll(py::handle objects);

void SetPythonError(const std::exception_ptr& thrown);

// For a call within one of the executor's, which watches for Ctrl-C already.
template <typename Body>
auto Unlocked(const Body& body) {
  try {
    const py::gil_scoped_release released;
    return body();
  } catch (...) {
    SetPythonError(std::current_exception());
    throw py::error_already_set();
  }
}

template <typename Body>
auto WithoutGil(const Body& body) {
  const InterruptWatch watch;
  return Unlocked(body);
}

}  // namespace ppc::python
