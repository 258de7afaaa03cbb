// The job's Python and its preloaded library, as the build embedded them.
#pragma once

#include <string_view>
#include <vector>

namespace ppc::tools {

struct ScratchFile {
  std::string_view name;  // under /.ppc
  std::string_view content;
};

std::vector<ScratchFile> ScratchFiles();

}  // namespace ppc::tools
