#pragma once

#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/explanation.h"

namespace ppc::tools {

const Explanation& Explain(Code code);

}  // namespace ppc::tools
