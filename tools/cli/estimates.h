// What the commands that estimate have in common.
#pragma once

#include <string>
#include <vector>

#include "common/report.h"
#include "ppc/compiler/simulate.h"

namespace ppc::tools {

// "compute 81%, tensor 12%, bubble 7%", without the parts that round to nothing.
std::string DescribeShares(const Simulation& simulation);
Json SharesAsJson(const Simulation::Shares& shares);  // in microseconds

using Remarks = std::vector<std::string>;
std::string ListRemarks(const Remarks& assumed, const Remarks& not_modelled,
                        std::string_view indent);
// In text, the remarks stay with the model.
void WriteModelWithRemarks(const v1::Model& model, const Remarks& assumed,
                           const Remarks& not_modelled, const std::string& path);

}  // namespace ppc::tools
