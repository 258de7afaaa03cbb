// How Megatron divides the layers into stages, and what it refuses.
#pragma once

#include "frontends/script_flags.h"

namespace ppc::importer {

// The layers of each stage in pipeline order, one letter each, as in a layout string: E is the
// embedding, t a decoder layer, m multi-token prediction, and L the loss. Throws ppc::Error.
std::vector<std::string> MegatronStages(ScriptFlags& flags, int64_t layers, int64_t ranks);

// Whether any flag asks for more than the even split.
bool ChoosesStages(ScriptFlags& flags);

}  // namespace ppc::importer
