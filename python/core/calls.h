// The compiler and the verifier, for python/ppc/_base/core.py. Arguments and results cross as JSON,
// so one build of this library serves every Python and every PyTorch.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <string_view>

#include "ppc/schemas/diagnostic.h"
#include "ppc/verifier/verify.h"

namespace ppc::python {

using Json = nlohmann::ordered_json;
using Calls = std::map<std::string_view, Json (*)(const Json& arguments)>;

Calls PlanCalls();

std::string Dump(const Json& json);

Json Record(const Diagnostics& diagnostics);
// All of a proved plan that Python reads, except for its operations.
Json Record(const Verdict& verdict);

}  // namespace ppc::python
