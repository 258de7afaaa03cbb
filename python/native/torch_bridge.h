// All that the module takes from libtorch_python, whose headers are slow to compile. No pybind11
// type crosses into that library, so the two need not be built with one version of pybind11.
#pragma once

#include <Python.h>

#include <exception>

namespace at {
class Tensor;
}  // namespace at

namespace ppc::python {

// A new reference; None for an undefined tensor.
PyObject* WrapTensor(const at::Tensor& tensor);
// Null if the object is no tensor.
const at::Tensor* UnwrapTensor(PyObject* object);

// Sets the Python exception that PyTorch would. That restores one which a hook or a custom
// function raised inside the autograd engine, with its traceback.
void RaiseAsPyTorchWould(const std::exception_ptr& thrown);

}  // namespace ppc::python
