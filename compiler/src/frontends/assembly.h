// The steps that turn the facts into a model, in the order in which they run.
#pragma once

#include "frontends/facts.h"
#include "ppc/schemas/sizes.h"

namespace ppc::importer {

// Writes the cluster and all three batch sizes.
Sizes WriteSizes(Importer& importer);
// Writes the dataset, the layers or what changes in the base model's, and the partition.
void WriteLayers(const Sizes& sizes, Importer& importer);

struct Device {
  std::string_view name;
  double memory_gib;
  double half_tflops;                // the maker's peak for dense 16-bit matrices
  double single_tflops;              // and for f32, with TF32 where there is one
  double link_gigabytes_per_second;  // a typical network link for each device
};
// The device that was asked for, if any.
const Device* FindDevice(const std::string& name);

}  // namespace ppc::importer
