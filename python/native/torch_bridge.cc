#include "torch_bridge.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

namespace ppc::python {

PyObject* WrapTensor(const at::Tensor& tensor) { return THPVariable_Wrap(tensor); }

const at::Tensor* UnwrapTensor(PyObject* object) {
  return THPVariable_Check(object) ? &THPVariable_Unpack(object) : nullptr;
}

void RaiseAsPyTorchWould(const std::exception_ptr& thrown) {
  torch::translate_exception_to_python(thrown);
}

}  // namespace ppc::python
