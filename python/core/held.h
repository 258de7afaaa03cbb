// The objects that Python holds by their addresses. The executor's module reads a plan from one.
#pragma once

#include <variant>

#include "ppc/schemas/files.h"
#include "ppc/verifier/prover.h"
#include "ppc/verifier/verify.h"

namespace ppc::python {

using Held = std::variant<Verdict, ModelFile, Prover>;

}  // namespace ppc::python
