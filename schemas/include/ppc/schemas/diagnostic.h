// A diagnostic is data: text, JSON and SARIF are all rendered from this one record.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ppc {

enum class Code {
  kBadInput,
  kWorldSizeMismatch,
  kBatchMismatch,
  kBadPartition,
  kArityMismatch,
  kDtypeMismatch,
  kShapeMismatch,
  kGradientMismatch,
  kUnmatchedSend,
  kUnmatchedRecv,
  kCrossedMessages,
  kCollectiveMismatch,
  kDeadlock,
  kBadDataflow,
  kOutOfMemory,
  kUndecided,
  kRunFailed,
  kInternalError,
};
inline constexpr int kCodeCount = static_cast<int>(Code::kInternalError) + 1;

// The stable name of a code, such as "shape-mismatch".
std::string_view CodeName(Code code);
std::optional<Code> ParseCode(std::string_view name);

enum class Severity { kError, kWarning };

struct Location {
  std::string file;
  int line = 0;  // from 1; 0 where the input has no lines
  int column = 0;
  std::string label;  // in the user's terms, such as "input 0 of layer `back`"
};

// The values that show a fault, in the order in which they are shown.
using Witness = std::vector<std::pair<std::string, int64_t>>;

struct Diagnostic {
  Severity severity = Severity::kError;
  Code code = Code::kBadInput;
  std::string message;
  std::vector<Location> locations;  // the first is where the fault is; the others are related
  Witness witness;
  std::vector<std::string> notes;
  std::string help;

  Diagnostic& At(Location location);
  Diagnostic& Note(std::string note);
  Diagnostic& Help(std::string remedy);
  Diagnostic& With(Witness values);
};

// Collects every independent fault. Past kMaxPerCode of one code, the rest are only counted.
class Diagnostics {
 public:
  static constexpr int kMaxPerCode = 20;

  // The reference is for chaining, and lasts until the next diagnostic is added.
  Diagnostic& Error(Code code, std::string message);
  Diagnostic& Warning(Code code, std::string message);
  Diagnostic& Add(Diagnostic diagnostic);
  void Append(const Diagnostics& other);

  // Counts one more error of a code that is already at its limit, and says whether it did.
  // A rule that can fire a million times calls this to skip building the text.
  bool Flooded(Code code);

  bool ok() const { return error_count_ == 0; }
  int64_t error_count() const { return error_count_; }
  bool Has(Code code) const { return errors_[static_cast<int>(code)] > 0; }
  int64_t LeftOut(Code code) const;
  std::span<const Diagnostic> all() const { return kept_; }

  // 0 with no error, 2 for bad input, 3 where the solver gave up and found no fault, else 1.
  int ExitStatus() const;

 private:
  std::vector<Diagnostic> kept_;
  Diagnostic discarded_;
  int64_t errors_[kCodeCount] = {};
  int64_t error_count_ = 0;
};

// The diagnostics as a person reads them.
std::string RenderText(const Diagnostics& diagnostics, bool colour = false);

// Thrown by the calls that return a value or fail. what() is the rendered text.
class Error : public std::runtime_error {
 public:
  explicit Error(Diagnostics diagnostics);
  Error(Code code, std::string message, std::string help = {});
  const Diagnostics& diagnostics() const { return diagnostics_; }

 private:
  Diagnostics diagnostics_;
};

}  // namespace ppc
