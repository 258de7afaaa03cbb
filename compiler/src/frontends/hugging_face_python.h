// Has transformers build a config's model, in a Python process of its own.
#pragma once

#include <cstdint>
#include <string>

#include "frontends/hjson.h"

namespace ppc::importer {

// Returns what describe_model.py answers, or throws ppc::Error. A `vocabulary` other than 0
// replaces the config's. `why` tells the user why Python is needed.
Value DescribeInPython(const Value& config, int64_t vocabulary, const std::string& why);

}  // namespace ppc::importer
