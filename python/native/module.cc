// The module's entry point, and errors on their way to Python.
#include "bindings.h"
#include "core/calls.h"

namespace ppc::python {
namespace {

void Translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    RaiseInPython(error);
  }
}

}  // namespace

void RaiseInPython(const Error& error, std::optional<int> culprit) {
  const auto errors = py::module_::import("ppc._base.errors");
  const auto records = py::module_::import("json").attr("loads")(Dump(Record(error.diagnostics())));
  const py::object type = errors.attr("Error");
  py::set_error(type, type(errors.attr("read_diagnostics")(records), culprit));
}

}  // namespace ppc::python

PYBIND11_MODULE(_native, module) {
  pybind11::register_local_exception_translator(ppc::python::Translate);
  ppc::python::BindExecutor(module);
}
