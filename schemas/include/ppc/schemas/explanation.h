// What `ppc explain` says about a code. Each is defined in the file of the rule that raises it.
#pragma once

#include <string_view>

namespace ppc {

// The tests run the examples that are schedules or parts of a model.
struct Explanation {
  std::string_view summary;
  std::string_view details;
  std::string_view bad;
  std::string_view good;
};

namespace about {
extern const Explanation kBadInput;
extern const Explanation kWorldSizeMismatch;
extern const Explanation kBatchMismatch;
extern const Explanation kRunFailed;
extern const Explanation kInternalError;
}  // namespace about

}  // namespace ppc
