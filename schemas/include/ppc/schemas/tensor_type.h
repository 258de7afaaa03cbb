// The declared type of a tensor, with its shape parsed.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ppc/schemas/expression.h"

namespace ppc {

// Numbered as v1::DType.
enum class Dtype { kF32 = 1, kF16, kBF16, kF64, kI64, kI32, kU8, kBool };

std::string_view DtypeName(Dtype dtype);  // "f32"
int64_t DtypeBytes(Dtype dtype);
bool IsFloating(Dtype dtype);

struct TensorType {
  std::string name;
  Dtype dtype = Dtype::kF32;
  std::vector<Expr> shape;
  bool requires_grad = false;

  // Whether dtype and shape are written alike.
  bool SameAs(const TensorType& other) const;
  Expr Bytes() const;
  // "f32[b, 4096]"; with `values`, each size that can be evaluated is shown as a number.
  std::string ToString(const Lookup& values = nullptr) const;
};

using Tuple = std::vector<TensorType>;

// The members that require a gradient: what travels backward.
Tuple GradientMembers(const Tuple& tuple);

// Each member of a tuple starts at a multiple of this many bytes in its slot.
inline constexpr int64_t kSlotAlignment = 256;
Expr SlotBytes(const Tuple& tuple);

}  // namespace ppc
