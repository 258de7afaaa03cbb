#pragma once

#include "simulate/issue_order.h"

namespace ppc {

// The step time as the executor issues these lists. Each rank has a compute stream and one stream
// for transfers. A transfer starts once both ranks have issued it, have ended the compute before
// it, and have ended their earlier transfers. Reductions cost nothing. Returns 0 if the lists hang.
int64_t IssuedTime(const Pipeline& pipeline, const std::vector<std::vector<Issued>>& lists);

}  // namespace ppc
