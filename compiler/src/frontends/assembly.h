// The steps that turn the facts into a model, in the order in which they run.
#pragma once

#include "frontends/facts.h"
#include "ppc/compiler/devices.h"
#include "ppc/schemas/sizes.h"

namespace ppc::importer {

// The value of --schedule, in either case and with `-` or `_`.
v1::Schedule::Kind ParseSchedule(const std::string& name);
// Reads the options, and then the files.
void ReadInputs(Importer& importer);
// Writes the cluster and all three batch sizes.
Sizes WriteSizes(Importer& importer);
// Writes the memory limit and the links. Returns the device whose speeds the estimates are for.
const Device& WriteDevice(Importer& importer);
// Writes the dataset, the layers or what changes in the base model's, and the partition.
void WriteLayers(const Sizes& sizes, const Device& device, Importer& importer);
// Throws if Megatron would refuse these sizes, or a batch on the way to them.
void CheckMegatronLimits(const Sizes& sizes, Importer& importer);

}  // namespace ppc::importer
