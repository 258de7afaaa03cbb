#include "layers/tensor_check.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "ppc/schemas/text.h"

namespace ppc::runtime {
namespace {

std::string ScalarTypeName(at::ScalarType type) {
  for (int i = static_cast<int>(Dtype::kF32); i <= static_cast<int>(Dtype::kBool); ++i) {
    const auto dtype = static_cast<Dtype>(i);
    if (ScalarTypeOf(dtype) == type) return std::string(DtypeName(dtype));
  }
  return c10::toString(type);
}

}  // namespace

std::string DescribeTensor(const at::Tensor& tensor) {
  if (!tensor.defined()) return "undefined";
  return fmt::format("{}{}[{}]", tensor.layout() == at::kStrided ? "" : "sparse ",
                     ScalarTypeName(tensor.scalar_type()), fmt::join(tensor.sizes().vec(), ", "));
}

bool Matches(const at::Tensor& tensor, const TensorType& type, const Lookup& values) {
  if (!tensor.defined() || tensor.layout() != at::kStrided ||
      tensor.scalar_type() != ScalarTypeOf(type.dtype) || tensor.dim() != std::ssize(type.shape)) {
    return false;
  }
  for (int i = 0; i < tensor.dim(); ++i) {
    if (Evaluate(type.shape[i], values) != tensor.size(i)) return false;
  }
  return true;
}

void RefuseTensor(const std::string& what, const at::Tensor& tensor, const TensorType& type,
                  const Lookup& values) {
  const bool wrong_dtype = tensor.defined() && tensor.scalar_type() != ScalarTypeOf(type.dtype);
  const std::string declared = type.ToString();
  const std::string here = type.ToString(values);
  throw Error(wrong_dtype ? Code::kDtypeMismatch : Code::kShapeMismatch,
              fmt::format("{} is {}, but the plan declares {}{}", what, DescribeTensor(tensor),
                          declared, here == declared ? "" : ", which here is " + here),
              "correct the tensor, or correct the model and compile it again. In Python, training "
              "and evaluation take the example's form, and a size that varies needs dynamic=");
}

int64_t SumOfVersions(const Tensors& tensors) {
  int64_t sum = 0;
  for (const at::Tensor& tensor : tensors) sum += tensor.is_inference() ? 0 : tensor._version();
  return sum;
}

int DataIndex(const Job& job, const std::string& name) {
  const auto found = std::ranges::find(job.data, name, &TensorType::name);
  if (found != job.data.end()) return found - job.data.begin();
  std::vector<std::string> names;
  for (const TensorType& type : job.data) names.push_back(Quoted(type.name));
  throw Error(Code::kBadInput, fmt::format("the model declares no data field {}", Quoted(name)),
              names.empty() ? "add it to the model's `data`" : "it has " + JoinWords(names, "and"));
}

int RowDimension(const TensorType& type) {
  for (int i = 0; i < std::ssize(type.shape); ++i) {
    if (type.shape[i].kind() == Expr::Kind::kName && type.shape[i].name() == "b") return i;
  }
  return -1;
}

}  // namespace ppc::runtime
