#include "ppc/executor/layer.h"

#include <fmt/format.h>

#include "layers/tensor_check.h"
#include "ppc/schemas/text.h"

namespace ppc {

at::ScalarType ScalarTypeOf(Dtype dtype) {
  static constexpr at::ScalarType kTypes[] = {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble,
                                              at::kLong,  at::kInt,  at::kByte,     at::kBool};
  return kTypes[static_cast<int>(dtype) - static_cast<int>(Dtype::kF32)];
}

std::vector<int64_t> ShapeOf(const TensorType& type, const Symbols& symbols) {
  const Lookup values = LookupIn(symbols);
  std::vector<int64_t> shape;
  shape.reserve(type.shape.size());
  for (const Expr& size : type.shape) {
    const std::optional<int64_t> value = Evaluate(size, values);
    if (!value || *value < 0) {
      throw Error(
          Code::kBadInput,
          fmt::format("the size {} in {} has no value", Quoted(size.ToString()), type.ToString()),
          "give every symbol that it uses a value within its declared range");
    }
    shape.push_back(*value);
  }
  return shape;
}

}  // namespace ppc
