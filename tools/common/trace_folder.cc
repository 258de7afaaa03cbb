#include "common/trace_folder.h"

#include <fmt/format.h>

#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/trace.h"

namespace ppc::tools {

namespace fs = std::filesystem;

std::vector<fs::path> TraceFilesIn(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (IsRankFileName(name) || name == kTraceOutcomeFile) files.push_back(entry.path());
  }
  return files;
}

void RequireEmptyOrTrace(const fs::path& folder) {
  if (fs::is_directory(folder) && (fs::is_empty(folder) || fs::exists(folder / kRecorderFolder)))
    return;
  throw Error(Code::kBadInput, fmt::format("`{}` exists, and is not a trace", folder.string()),
              "name a new or empty folder with -o");
}

void ThrowUnwritableTrace(const fs::path& folder, const fs::filesystem_error& error) {
  throw Error(
      Code::kBadInput,
      fmt::format("cannot write the trace `{}`: {}", folder.string(), error.code().message()),
      "name a writable folder with -o");
}

}  // namespace ppc::tools
