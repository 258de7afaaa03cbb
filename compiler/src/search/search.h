#pragma once

#include "passes/draft.h"

namespace ppc {

// Chooses the layout and the order for an AUTO schedule. Returns whether it found any.
bool Search(Draft& draft);

}  // namespace ppc
