#include "cli/estimates.h"

#include <fmt/format.h>

#include <algorithm>

#include "ppc/schemas/file_io.h"
#include "ppc/schemas/files.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {

std::string DescribeShares(const Simulation& simulation) {
  const auto whole = static_cast<double>(std::max<int64_t>(1, simulation.issued_time));
  std::string text;
  for (const auto& [name, time] : simulation.shares.Named()) {
    const double percent = 100 * static_cast<double>(time) / whole;
    if (percent >= 0.05)
      text += fmt::format("{}{} {:.1f}%", text.empty() ? "" : ", ", name, percent);
  }
  return text;
}

Json SharesAsJson(const Simulation::Shares& shares) {
  Json parts;
  for (const auto& [name, time] : shares.Named()) parts[name] = static_cast<double>(time) / 1000;
  return parts;
}

std::string ListRemarks(const Remarks& assumed, const Remarks& not_modelled,
                        std::string_view indent) {
  std::string text;
  for (const std::string& line : assumed)
    text += fmt::format("{}assumed: {}\n", indent, Printable(line));
  for (const std::string& line : not_modelled)
    text += fmt::format("{}not modelled: {}\n", indent, Printable(line));
  return text;
}

void WriteModelWithRemarks(const v1::Model& model, const Remarks& assumed,
                           const Remarks& not_modelled, const std::string& path) {
  const Encoding encoding = EncodingFor(path);
  WriteFile(path, (encoding == Encoding::kText ? ListRemarks(assumed, not_modelled, "# ") : "") +
                      Encode(model, encoding));
}

}  // namespace ppc::tools
