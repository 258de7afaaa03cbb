// What the compiler is asked, and what its search reports.
#pragma once

namespace ppc {

struct CompileOptions {};

struct SearchReport {};

}  // namespace ppc
