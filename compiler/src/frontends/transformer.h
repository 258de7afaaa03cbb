// The layers of a transformer, with estimates of their times and memory. docs/import.md has the
// method.
#pragma once

#include "frontends/facts.h"
#include "ppc/schemas/sizes.h"

namespace ppc::importer {

struct Estimate {
  Sizes sizes;
  int64_t sequence_length = 0;
  v1::DType dtype = v1::F32;
  double flops_per_second = 0;
  // The rows that the layers after the embedding expect: "b", or a fixed number.
  std::string rows = "b";
};

// Replaces the model's data, layers and ties. `letters` lists the layers as a Megatron layout does,
// with `-` for one that only passes its input on. Returns the number of parameters.
int64_t WriteTransformer(const Facts& facts, const Estimate& estimate, std::string_view letters,
                         v1::Model& model);

// Throws if the sizes do not fit each other, or the axes that divide them.
void CheckArchitecture(const Facts& facts, const Estimate& estimate);

}  // namespace ppc::importer
