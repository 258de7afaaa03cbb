#include "ppc/schemas/diagnostic.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "ppc/schemas/explanation.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

constexpr std::array<std::string_view, kCodeCount> kCodeNames = {
    "bad-input",      "world-size-mismatch", "batch-mismatch",   "bad-partition",
    "arity-mismatch", "dtype-mismatch",      "shape-mismatch",   "gradient-mismatch",
    "unmatched-send", "unmatched-recv",      "crossed-messages", "collective-mismatch",
    "deadlock",       "bad-dataflow",        "out-of-memory",    "undecided",
    "run-failed",     "internal-error",
};

std::string Paint(std::string_view text, std::string_view style, bool colour) {
  return colour ? fmt::format("\x1b[{}m{}\x1b[0m", style, text) : std::string(text);
}

std::string RenderLocation(const Location& location) {
  std::string text = location.file;
  if (location.line > 0) text += fmt::format(":{}", location.line);
  if (location.line > 0 && location.column > 0) text += fmt::format(":{}", location.column);
  if (!text.empty() && !location.label.empty()) text += ", ";
  return Printable(text + location.label);
}

std::string RenderOne(const Diagnostic& diagnostic, bool colour) {
  const bool is_error = diagnostic.severity == Severity::kError;
  const std::string head =
      fmt::format("{}[{}]", is_error ? "error" : "warning", CodeName(diagnostic.code));
  std::string text = fmt::format("{}: {}\n", Paint(head, is_error ? "1;31" : "1;33", colour),
                                 Paint(Printable(diagnostic.message), "1", colour));
  for (const Location& location : diagnostic.locations) {
    text += fmt::format("  {} {}\n", Paint("-->", "34", colour), RenderLocation(location));
  }
  for (const std::string& note : diagnostic.notes) text += fmt::format("  {}\n", Printable(note));
  if (!diagnostic.help.empty()) {
    text += fmt::format("  {} {}\n", Paint("help:", "32", colour), Printable(diagnostic.help));
  }
  return text;
}

Diagnostics Single(Code code, std::string message, std::string help) {
  Diagnostics diagnostics;
  diagnostics.Error(code, std::move(message)).Help(std::move(help));
  return diagnostics;
}

}  // namespace

std::string_view CodeName(Code code) { return kCodeNames[static_cast<int>(code)]; }

std::optional<Code> ParseCode(std::string_view name) {
  const auto* found = std::ranges::find(kCodeNames, name);
  if (found == kCodeNames.end()) return std::nullopt;
  return static_cast<Code>(found - kCodeNames.begin());
}

Diagnostic& Diagnostic::At(Location location) {
  locations.push_back(std::move(location));
  return *this;
}

Diagnostic& Diagnostic::Note(std::string note) {
  if (!note.empty()) notes.push_back(std::move(note));
  return *this;
}

Diagnostic& Diagnostic::Help(std::string remedy) {
  help = std::move(remedy);
  return *this;
}

Diagnostic& Diagnostic::With(Witness values) {
  witness = std::move(values);
  return *this;
}

Diagnostic& Diagnostics::Error(Code code, std::string message) {
  return Add({.severity = Severity::kError, .code = code, .message = std::move(message)});
}

Diagnostic& Diagnostics::Warning(Code code, std::string message) {
  return Add({.severity = Severity::kWarning, .code = code, .message = std::move(message)});
}

Diagnostic& Diagnostics::Add(Diagnostic diagnostic) {
  if (diagnostic.severity == Severity::kError) {
    if (Flooded(diagnostic.code)) return discarded_ = std::move(diagnostic);
    ++errors_[static_cast<int>(diagnostic.code)];
    ++error_count_;
  }
  return kept_.emplace_back(std::move(diagnostic));
}

void Diagnostics::Append(const Diagnostics& other) {
  for (const Diagnostic& diagnostic : other.kept_) Add(diagnostic);
  for (int code = 0; code < kCodeCount; ++code) {
    const int64_t left_out = other.LeftOut(static_cast<Code>(code));
    errors_[code] += left_out;
    error_count_ += left_out;
  }
}

bool Diagnostics::Flooded(Code code) {
  if (errors_[static_cast<int>(code)] < kMaxPerCode) return false;
  ++errors_[static_cast<int>(code)];
  ++error_count_;
  return true;
}

int64_t Diagnostics::LeftOut(Code code) const {
  return std::max<int64_t>(0, errors_[static_cast<int>(code)] - kMaxPerCode);
}

int Diagnostics::ExitStatus() const {
  if (ok()) return 0;
  if (Has(Code::kBadInput)) return 2;
  return error_count_ == errors_[static_cast<int>(Code::kUndecided)] ? 3 : 1;
}

std::string RenderText(const Diagnostics& diagnostics, bool colour) {
  std::vector<std::string> blocks;
  for (const Diagnostic& diagnostic : diagnostics.all()) {
    blocks.push_back(RenderOne(diagnostic, colour));
  }
  for (int index = 0; index < kCodeCount; ++index) {
    const auto code = static_cast<Code>(index);
    if (const int64_t more = diagnostics.LeftOut(code)) {
      blocks.push_back(fmt::format("... and {} more of {}\n", Grouped(more), CodeName(code)));
    }
  }
  std::string text;
  for (const std::string& block : blocks) text += (text.empty() ? "" : "\n") + block;
  return text;
}

Error::Error(Diagnostics diagnostics)
    : std::runtime_error(RenderText(diagnostics)), diagnostics_(std::move(diagnostics)) {}

Error::Error(Code code, std::string message, std::string help)
    : Error(Single(code, std::move(message), std::move(help))) {}

constexpr Explanation about::kRunFailed = {
    "A rank or a command failed while it ran",
    "A stage threw, a process died, or a deadline passed. Every rank stops, and names the rank at "
    "fault and the cause. After a timeout, the report lists the operation that each rank had "
    "reached. In a trace or a dry run, the ranks' calls agree as far as they go, but a rank raised "
    "or "
    "died, the command failed, or time ran out.",
    "ppc run plan.pb --nproc 2 --timeout 0.001", "ppc run plan.pb --nproc 2 --timeout 600"};

constexpr Explanation about::kInternalError = {
    "ppc found a fault in itself",
    "One of ppc's own checks failed, so no verdict was given. Please report it, with the input.",
    "ppc verify plan.pb --cross-check   # and the two methods disagree",
    "ppc verify plan.pb --cross-check   # and they agree"};

}  // namespace ppc
