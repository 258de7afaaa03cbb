#include "ppc/schemas/action.h"

#include <fmt/format.h>

#include <algorithm>

#include "model/action_names.h"

namespace ppc {

std::string CellText(const Action& action) {
  const std::string_view name = kActionNames[static_cast<int>(action.kind)];
  if (action.kind >= ActionKind::kReduceGradients) return fmt::format("{}{}", action.stage, name);
  return fmt::format("{}{}{}", action.stage, name, action.microbatch);
}

std::string Describe(const Action& action) {
  constexpr std::string_view kNouns[] = {
      "forward",         "backward",         "input gradient",
      "weight gradient", "activation send",  "activation receive",
      "gradient send",   "gradient receive", "gradient reduction",
      "unshard",         "reshard"};
  std::string text =
      fmt::format("the {} of stage {}", kNouns[static_cast<int>(action.kind)], action.stage);
  if (action.kind < ActionKind::kReduceGradients) {
    text += fmt::format(", microbatch {}", action.microbatch);
  }
  return text;
}

bool ScheduleTable::HasCommunication() const {
  return std::ranges::any_of(rows, [](const std::vector<Action>& row) {
    return std::ranges::any_of(row, [](const Action& action) {
      return !action.is_compute() && action.kind != ActionKind::kReduceGradients;
    });
  });
}

Location ScheduleTable::Locate(int rank, size_t index) const {
  const std::string text = CellText(rows[rank][index]);
  if (cells.empty()) return {file, 0, 0, fmt::format("`{}` on rank {}", text, rank)};
  const Cell& cell = cells[rank][index];
  return {file, cell.line, cell.column,
          fmt::format("rank {}, cell {} (`{}`)", rank, cell.number, text)};
}

std::string WriteScheduleCsv(const ActionLists& rows) {
  std::string text;
  for (const std::vector<Action>& row : rows) {
    for (const Action& action : row) text += (&action == row.data() ? "" : ",") + CellText(action);
    text += "\r\n";
  }
  return text;
}

}  // namespace ppc
