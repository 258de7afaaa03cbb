#include "calls.h"

#include "torch_bridge.h"

namespace ppc::python {

py::object Wrap(const at::Tensor& tensor) {
  PyObject* object = WrapTensor(tensor);
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

py::list Wrap(const Tensors& tensors) {
  py::list list(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) list[i] = Wrap(tensors[i]);
  return list;
}

at::Tensor Unwrap(py::handle object) {
  if (const at::Tensor* tensor = UnwrapTensor(object.ptr())) return *tensor;
  throw py::type_error("expected a tensor");
}

Tensors UnwrapAll(py::handle objects) {
  Tensors tensors;
  for (const py::handle object : objects) tensors.push_back(Unwrap(object));
  return tensors;
}

void SetPythonError(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const RunError& error) {
    if (PyErr_CheckSignals() == 0) RaiseInPython(error, error.culprit());
  } catch (const Error& error) {
    RaiseInPython(error);
  } catch (...) {
    RaiseAsPyTorchWould(thrown);
  }
}

}  // namespace ppc::python
