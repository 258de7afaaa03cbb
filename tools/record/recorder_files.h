// The Python files of this folder, as the build embedded them.
#pragma once

#include <string_view>
#include <vector>

namespace ppc::tools {

struct RecorderFile {
  std::string_view name;
  std::string_view text;
};

std::vector<RecorderFile> RecorderFiles();

}  // namespace ppc::tools
