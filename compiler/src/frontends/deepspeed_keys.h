// What ppc knows of each key of DeepSpeed's config.
#pragma once

#include <string>

#include "frontends/facts.h"
#include "frontends/hjson.h"

namespace ppc::importer {

// Each key is read elsewhere, harmless, listed as not modelled, or refused.
void CheckDeepSpeedKeys(const Value& config, Importer& importer);

// For a key that changes memory in a way that ppc cannot estimate. It is refused, unless the base
// model declares the layers; then their peak is no longer proved.
void ChangesMemory(const Value& key, const std::string& effect, Importer& importer);
bool HasDeclaredLayers(const Importer& importer);

}  // namespace ppc::importer
