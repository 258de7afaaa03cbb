#pragma once

namespace ppc::tools {

// Without this, page faults take a quarter of the time that a large plan needs.
void PrepareHeap();

}  // namespace ppc::tools
