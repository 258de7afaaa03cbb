// The folder that `ppc record` and `ppc dry-run` write a trace into.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace ppc::tools {

// A folder that has this one is a trace. It is inside, so that a launcher which passes the
// recorder's PYTHONPATH to other nodes finds it there.
inline constexpr std::string_view kRecorderFolder = ".recorder";

// The ranks' files and the outcome.
std::vector<std::filesystem::path> TraceFilesIn(const std::filesystem::path& folder);

// For a path that exists. Throws unless it is an empty folder or a trace.
void RequireEmptyOrTrace(const std::filesystem::path& folder);

[[noreturn]] void ThrowUnwritableTrace(const std::filesystem::path& folder,
                                       const std::filesystem::filesystem_error& error);

}  // namespace ppc::tools
