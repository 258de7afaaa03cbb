// Reads PyTorch's schedule CSV, also as spreadsheets save it and people type it.
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include "model/action_names.h"
#include "ppc/schemas/action.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

constexpr std::string_view kSeparators = ",;\t|";
constexpr std::string_view kPairSuffix = ")OVERLAP_F_B";

std::string_view Trim(std::string_view text, std::string_view padding = " \t") {
  text.remove_prefix(std::min(text.find_first_not_of(padding), text.size()));
  return text.substr(0, text.find_last_not_of(padding) + 1);
}

// Without quotes, the padding in and around them, and a spreadsheet's leading apostrophe.
std::string_view Bare(std::string_view cell) { return Trim(cell, " \t\"'"); }

std::string Upper(std::string_view text) {
  std::string upper(text);
  for (char& c : upper) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return upper;
}

// A number too large for the type becomes one that is past every limit.
std::optional<int32_t> TakeNumber(std::string_view& text) {
  const size_t digits = std::min(text.find_first_not_of("0123456789"), text.size());
  if (digits == 0) return std::nullopt;
  int32_t number = INT32_MAX;
  std::from_chars(text.begin(), text.begin() + digits, number);
  text.remove_prefix(digits);
  return number;
}

std::optional<Action> ParseAction(std::string_view text) {
  const std::optional<int32_t> stage = TakeNumber(text);
  const std::string_view name = text.substr(0, text.find_first_of("0123456789"));
  const auto* found = std::ranges::find(kActionNames, name);
  if (!stage || found == std::end(kActionNames)) return std::nullopt;
  text.remove_prefix(name.size());
  const auto kind = static_cast<ActionKind>(found - std::begin(kActionNames));
  const std::optional<int32_t> microbatch =
      kind < ActionKind::kReduceGradients ? TakeNumber(text) : 0;
  if (!microbatch || !text.empty()) return std::nullopt;
  return Action{kind, *stage, *microbatch};
}

// Appends one action, or the two of a fused pair. Returns whether the cell could be read.
bool ParseCell(std::string_view cell, std::vector<Action>& actions) {
  std::string text = Upper(cell);
  if (!text.starts_with('(')) {
    const std::optional<Action> action = ParseAction(text);
    if (action) actions.push_back(*action);
    return action.has_value();
  }
  const size_t middle = text.find(';');
  if (middle == std::string::npos || !text.ends_with(kPairSuffix)) return false;
  const std::string_view view = text;
  const auto first = ParseAction(Trim(view.substr(1, middle - 1)));
  const auto second =
      ParseAction(Trim(view.substr(middle + 1, view.size() - kPairSuffix.size() - middle - 1)));
  if (!first || !second || !first->is_compute() || !second->is_compute()) return false;
  actions.insert(actions.end(), {*first, *second});
  return true;
}

// No cell holds a separator outside its parentheses, so any of them may be used, even mixed.
size_t CellLength(std::string_view rest) {
  bool in_pair = false;
  for (size_t i = 0; i < rest.size(); ++i) {
    if (rest[i] == '(' || rest[i] == ')') in_pair = rest[i] == '(';
    if (kSeparators.find(rest[i]) != std::string_view::npos && !(in_pair && rest[i] == ';')) {
      return i;
    }
  }
  return rest.size();
}

// A comment, or the line by which Excel names the separator.
bool IsPreamble(std::string_view line) {
  return Bare(line).starts_with('#') || Upper(Bare(line).substr(0, 4)) == "SEP=";
}

class Reader {
 public:
  explicit Reader(const std::string& name) { table_.file = name; }

  ScheduleTable Read(std::string_view text) {
    for (int32_t number = 1; !text.empty(); ++number) {
      const std::string_view line = text.substr(0, text.find('\n'));
      if (!IsPreamble(line)) ReadRow(line, number);
      text.remove_prefix(std::min(line.size() + 1, text.size()));
    }
    if (!faults_.ok()) throw Error(std::move(faults_));
    if (table_.rows.empty()) {
      Refuse({table_.file}, fmt::format("`{}` is empty", table_.file),
             "give a schedule, with one row for each rank");
    }
    return std::move(table_);
  }

 private:
  void ReadRow(std::string_view line, int32_t line_number) {
    std::vector<Action> row;
    std::vector<ScheduleTable::Cell> cells;
    int32_t number = 1;
    int32_t column = 1;
    size_t counted_to = 0;
    for (size_t at = 0; at <= line.size(); ++number) {
      const size_t length = CellLength(line.substr(at));
      const std::string_view text = Bare(line.substr(at, length));
      at += length + 1;
      if (text.empty()) continue;
      const auto start = static_cast<size_t>(text.begin() - line.begin());
      column += CountCharacters(line.substr(counted_to, start - counted_to));
      counted_to = start;
      const ScheduleTable::Cell cell{line_number, column, number};
      if (!ParseCell(text, row)) ReportCell(text, cell);
      while (cells.size() < row.size()) {
        CountAction(row[cells.size()], cell);
        cells.push_back(cell);
      }
    }
    if (row.empty()) return;
    table_.rows.push_back(std::move(row));
    table_.cells.push_back(std::move(cells));
    RequireAtMost(std::ssize(table_.rows), limits::kPipelineRanks, "rows", table_.cells.back()[0]);
  }

  void CountAction(const Action& action, const ScheduleTable::Cell& cell) {
    RequireAtMost(int64_t{action.stage} + 1, limits::kStages, "stages", cell);
    RequireAtMost(int64_t{action.microbatch} + 1, limits::kMicrobatches, "microbatches", cell);
    table_.stages = std::max(table_.stages, action.stage + 1);
    table_.microbatches = std::max(table_.microbatches, action.microbatch + 1);
    RequireAtMost(int64_t{table_.stages} * table_.microbatches, limits::kStageMicrobatches,
                  "stages times microbatches", cell);
    RequireAtMost(++actions_, limits::kOperations, "operations", cell);
  }

  Location Locate(const ScheduleTable::Cell& cell) const {
    return {table_.file, cell.line, cell.column,
            fmt::format("rank {}, cell {}", table_.rows.size(), cell.number)};
  }

  void ReportCell(std::string_view text, const ScheduleTable::Cell& cell) {
    if (faults_.Flooded(Code::kBadInput)) return;
    faults_.Error(Code::kBadInput, fmt::format("cannot read the cell {}", Quoted(text)))
        .At(Locate(cell))
        .Help(
            "cells look like 2F0, 2B0, 2I0, 2W0, 2SEND_F0, 2RECV_B0, 2REDUCE_GRAD or "
            "(0F3;3B1)OVERLAP_F_B, with commas between them, and no header or row labels");
  }

  void RequireAtMost(int64_t count, int64_t limit, std::string_view things,
                     const ScheduleTable::Cell& cell) {
    if (count <= limit) return;
    Refuse(Locate(cell),
           fmt::format("the schedule is past the limit of {} {}", Grouped(limit), things),
           "check the numbers in this cell; counts come from the highest indices");
  }

  [[noreturn]] void Refuse(Location where, std::string message, std::string help) {
    faults_.Error(Code::kBadInput, std::move(message)).At(std::move(where)).Help(std::move(help));
    throw Error(std::move(faults_));
  }

  ScheduleTable table_;
  Diagnostics faults_;
  int64_t actions_ = 0;
};

}  // namespace

bool LooksLikeScheduleCsv(std::string_view content) {
  const size_t first = content.find_first_not_of("\xEF\xBB\xBF \t\r\n,;|\"'(");
  return first != std::string::npos && std::isdigit(static_cast<unsigned char>(content[first])) &&
         !HasControlCharacters(content.substr(0, 4096));
}

ScheduleTable ParseScheduleCsv(std::string_view content, const std::string& name) {
  return Reader(name).Read(DecodeText(content, name));
}

}  // namespace ppc
