// What `ppc explain` says about each code.
#pragma once

#include <string_view>

#include "ppc/schemas/diagnostic.h"

namespace ppc::tools {

struct Explanation {
  Code code;
  std::string_view summary;
  std::string_view details;
  std::string_view bad;
  std::string_view good;
};

const Explanation& Explain(Code code);

}  // namespace ppc::tools
