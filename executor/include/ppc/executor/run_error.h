// How a rank learns that the job has stopped for a reason outside its own code.
#pragma once

#include <optional>
#include <utility>

#include "ppc/schemas/diagnostic.h"

namespace ppc {

// Its one diagnostic has the code `run-failed`.
class RunError : public Error {
 public:
  enum class Cause {
    kRankFailed,   // it threw, or its plan or data were refused
    kRankLost,     // its process ended, it closed its executor, or a connection broke
    kTimeout,      // an operation passed the deadline
    kInterrupted,  // see ExecutorOptions::interrupted
  };

  RunError(Diagnostics diagnostics, Cause cause, std::optional<int> culprit)
      : Error(std::move(diagnostics)), cause_(cause), culprit_(culprit) {}

  Cause cause() const { return cause_; }
  // The global rank at fault, where one can be told.
  std::optional<int> culprit() const { return culprit_; }

 private:
  Cause cause_;
  std::optional<int> culprit_;
};

}  // namespace ppc
