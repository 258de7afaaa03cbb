#include "pattern.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <random>

#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/diagnostic.h"

namespace ppc {

at::Tensor Pattern(at::IntArrayRef shape, const at::TensorOptions& options,
                   std::initializer_list<int64_t> key, int64_t modulus) {
  // A prime, so that no row of a likely shape repeats another.
  constexpr int64_t kPeriod = 1021;
  const int64_t count = c10::multiply_integers(shape);
  std::seed_seq seed(key);
  std::minstd_rand random(seed);
  std::vector<int64_t> period(std::min(count, kPeriod));
  for (int64_t& value : period) {
    value = static_cast<int64_t>(random() % (options.dtype() == at::kBool ? 2 : modulus));
  }
  return at::tensor(period)
      .to(options)
      .repeat(CeilDivide(count, kPeriod))
      .narrow(0, 0, count)
      .view(shape);
}

void CheckArrival(const std::string& what, const at::Tensor& actual, const at::Tensor& expected,
                  bool is_sum) {
  const bool rounds = is_sum && expected.is_floating_point() && expected.element_size() == 2;
  if (actual.defined() && actual.sizes() == expected.sizes() &&
      (actual.equal(expected) || (rounds && actual.allclose(expected, 0.02)))) {
    return;
  }
  throw Error(Code::kRunFailed, what + " does not hold the values that were sent",
              "suspect the network, the transport or the device's memory");
}

}  // namespace ppc
