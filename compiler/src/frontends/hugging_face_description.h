// Turns what describe_model.py says of a model into an Architecture with the same parameters.
#pragma once

#include "frontends/facts.h"
#include "frontends/hjson.h"

namespace ppc::importer {

Architecture ReadDescription(const Value& description, const Value& config, Importer& importer);

}  // namespace ppc::importer
