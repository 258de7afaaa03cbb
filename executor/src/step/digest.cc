#include "step/digest.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstring>

namespace ppc::runtime {
namespace {

constexpr uint64_t kFactor = 0x9e3779b97f4a7c15;
constexpr int kShift = 29;
// A device takes this many words at a time, since each needs several 64-bit temporaries.
constexpr int64_t kChunkWords = int64_t{1} << 17;

at::Tensor Dense(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_neg() ? tensor
                                                    : tensor.detach().resolve_neg().contiguous();
}

// At most 32 bits, or changes to the top bits of two words would cancel.
at::ScalarType WordType(const at::Tensor& tensor) {
  if (tensor.element_size() == 1) return at::kChar;
  return tensor.element_size() == 2 ? at::kShort : at::kInt;
}

template <typename Word>
int64_t SumOfWords(const at::Tensor& dense) {
  const auto* bytes = static_cast<const char*>(dense.const_data_ptr());
  const size_t size = dense.nbytes();
  uint64_t place = 0;
  uint64_t sum = 0;
  for (size_t at = 0; at < size; at += sizeof(Word)) {
    Word word;
    std::memcpy(&word, bytes + at, sizeof word);
    const auto key = static_cast<int64_t>(place += kFactor);
    sum += static_cast<uint64_t>((key ^ (key >> kShift)) | 1) * static_cast<uint64_t>(word);
  }
  return static_cast<int64_t>(sum);
}

}  // namespace

int64_t DigestOnHost(const at::Tensor& tensor) {
  const at::Tensor dense = Dense(tensor);
  switch (WordType(dense)) {
    case at::kChar:
      return SumOfWords<int8_t>(dense);
    case at::kShort:
      return SumOfWords<int16_t>(dense);
    default:
      return SumOfWords<int32_t>(dense);
  }
}

bool DigestsTogether(at::TensorList tensors, const at::Tensor& next) {
  const at::Tensor& first = tensors.front();
  return first.sizes() == next.sizes() && first.dtype() == next.dtype() &&
         first.device() == next.device() && (std::ssize(tensors) + 1) * next.numel() <= kChunkWords;
}

at::Tensor DigestsOnDevice(at::TensorList tensors) {
  const at::NoGradGuard no_grad;
  const int64_t count = std::ssize(tensors);
  const int64_t elements = tensors.front().numel();
  const at::Tensor all = Dense(count == 1 ? tensors.front() : at::stack(tensors));
  const at::Tensor words = all.as_strided({count, elements}, {elements, 1}).view(WordType(all));
  const at::TensorOptions longs = all.options().dtype(at::kLong);
  at::Tensor sums = at::zeros({count}, longs);
  for (int64_t start = 0; start < words.size(1); start += kChunkWords) {
    const int64_t end = std::min(start + kChunkWords, words.size(1));
    const at::Tensor keys =
        at::arange(start + 1, end + 1, longs).mul_(static_cast<int64_t>(kFactor));
    keys.bitwise_xor_(keys.bitwise_right_shift(kShift)).bitwise_or_(1);
    sums.add_(words.slice(1, start, end).to(at::kLong).mul_(keys).sum(1));
  }
  return sums;
}

}  // namespace ppc::runtime
