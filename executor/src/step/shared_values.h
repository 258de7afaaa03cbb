// Integers that some ranks know and all must agree on, in a form that one collective can merge.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>

#include <bit>
#include <cstdint>
#include <optional>

#include "ppc/schemas/arithmetic.h"

namespace ppc::runtime {

// Each field is a value and its complement, so the elementwise maximum of several shared values
// holds both the highest and the lowest offer. No value looks like an empty field.
class SharedValues {
 public:
  explicit SharedValues(int64_t fields)
      : SharedValues(at::full({2 * fields}, kMinInt, at::kLong)) {}
  explicit SharedValues(at::Tensor words)
      : words_(std::move(words)), data_(words_.data_ptr<int64_t>()) {}

  const at::Tensor& words() const { return words_; }
  int64_t size() const { return words_.numel() / 2; }

  // The first offer for a field stands.
  void Offer(int64_t field, int64_t value) {
    if (Get(field)) return;
    data_[2 * field] = value;
    data_[2 * field + 1] = ~value;
  }
  void OfferReal(int64_t field, double value) { Offer(field, std::bit_cast<int64_t>(value + 0.0)); }

  // Fills the fields from `first` on, in words that may be on a device.
  static void OfferAll(const at::Tensor& words, int64_t first, const at::Tensor& values) {
    const at::Tensor pairs = words.view({-1, 2}).narrow(0, first, values.numel());
    pairs.select(1, 0).copy_(values);
    pairs.select(1, 1).copy_(values.bitwise_not());
  }

  // The highest offer.
  std::optional<int64_t> Get(int64_t field) const {
    if (data_[2 * field] == kMinInt && data_[2 * field + 1] == kMinInt) return std::nullopt;
    return data_[2 * field];
  }
  std::optional<double> GetReal(int64_t field) const {
    const std::optional<int64_t> bits = Get(field);
    return bits ? std::optional(std::bit_cast<double>(*bits)) : std::nullopt;
  }
  bool Disputed(int64_t field) const { return Get(field) && *Get(field) != ~data_[2 * field + 1]; }

 private:
  at::Tensor words_;
  int64_t* data_;
};

}  // namespace ppc::runtime
