// Small models and plans for tests, and ways to ask about them.
#pragma once

#include <doctest/doctest.h>
#include <fmt/format.h>

#include <random>
#include <string>
#include <vector>

#include "ppc/driver/driver.h"

namespace ppc::test {

// The distinct error codes, sorted and joined by spaces; "ok" if there are none.
std::string Codes(const Diagnostics& diagnostics);

// Compiles and verifies a model's text, as `ppc compile` does.
Diagnostics Check(const std::string& model);
PlanFile PlanOf(const std::string& model);

// Two layers that pass `sent` and `received`, which are lists of Tensor fields.
std::string TwoLayers(const std::string& sent, const std::string& received,
                      const std::string& rest);
// The same, for one f32 tensor with these shapes.
std::string Shapes(const std::string& sent, const std::string& received, const std::string& rest);

struct LayerCost {
  int64_t forward = 1;  // in microseconds
  int64_t input = 1;
  int64_t weight = 1;
  int64_t held = 1;
  int64_t held_for_weight = 1;
  int64_t parameters = 0;
};
// A chain of layers named l0, l1 and so on. `rest` gives the cluster, the batch and anything else.
std::string Chain(const std::vector<LayerCost>& costs, const std::string& rest);
std::string Setup(int ranks, int microbatches, const std::string& cluster_extra = "");

// The value of one name in a diagnostic's witness; -1 if it has none.
int64_t WitnessOf(const Diagnostic& diagnostic, const std::string& name);

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}
  // Both ends included.
  int Between(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1)); }
  bool OneIn(int odds) { return Between(1, odds) == 1; }
  template <typename T>
  T Pick(const std::vector<T>& choices) {
    return choices[engine_() % choices.size()];
  }

 private:
  std::mt19937_64 engine_;
};

// An expression over `names` that uses every operator.
std::string RandomExpression(Dice& dice, const std::vector<std::string>& names, int depth);

}  // namespace ppc::test
