#include "ppc/schemas/tensor_type.h"

#include <algorithm>
#include <iterator>

namespace ppc {
namespace {

struct DtypeFacts {
  std::string_view name;
  int64_t bytes;
};

DtypeFacts FactsOf(Dtype dtype) {
  constexpr DtypeFacts kFacts[] = {{"f32", 4}, {"f16", 2}, {"bf16", 2}, {"f64", 8},
                                   {"i64", 8}, {"i32", 4}, {"u8", 1},   {"bool", 1}};
  return kFacts[static_cast<int>(dtype) - 1];
}

}  // namespace

std::string_view DtypeName(Dtype dtype) { return FactsOf(dtype).name; }
int64_t DtypeBytes(Dtype dtype) { return FactsOf(dtype).bytes; }
bool IsFloating(Dtype dtype) { return dtype <= Dtype::kF64; }

bool TensorType::SameAs(const TensorType& other) const {
  return dtype == other.dtype && std::ranges::equal(shape, other.shape, &Expr::SameAs);
}

Expr TensorType::Bytes() const {
  Expr bytes = DtypeBytes(dtype);
  for (const Expr& size : shape) bytes = bytes * size;
  return bytes;
}

std::string TensorType::ToString(const Lookup& values) const {
  std::string text = std::string(DtypeName(dtype)) + "[";
  for (const Expr& size : shape) {
    if (&size != shape.data()) text += ", ";
    const std::optional<int64_t> value = Evaluate(size, values);
    text += value ? std::to_string(*value) : size.ToString();
  }
  return text + "]";
}

Tuple GradientMembers(const Tuple& tuple) {
  Tuple members;
  std::ranges::copy_if(tuple, std::back_inserter(members), &TensorType::requires_grad);
  return members;
}

Expr SlotBytes(const Tuple& tuple) {
  std::vector<Expr> terms;
  for (const TensorType& member : tuple) {
    terms.push_back(Expr::Apply(Expr::Kind::kCeilDivide, {member.Bytes(), kSlotAlignment}) *
                    kSlotAlignment);
  }
  return SumOf(terms);
}

}  // namespace ppc
