#include <fmt/format.h>

#include <fstream>

#include "dry_run/sandbox.h"
#include "dry_run/scratch_files.h"
#include "ppc/schemas/diagnostic.h"

namespace ppc::tools {
namespace {

namespace fs = std::filesystem;

void Write(const fs::path& file, std::string_view content) {
  fs::create_directories(file.parent_path());
  if (!(std::ofstream(file, std::ios::binary) << content << std::flush))
    throw fs::filesystem_error("write", file, {errno, std::generic_category()});
}

}  // namespace

void FurnishScratch(const fs::path& scratch) {
  try {
    fs::create_directories(scratch / "trace");
    fs::create_directories(scratch / "bin");
    for (const auto& [name, content] : ScratchFiles()) {
      Write(scratch / name, content);
      if (!name.starts_with("python/_ppc_dry/bin/")) continue;
      const fs::path program = scratch / "bin" / fs::path(name).filename();
      Write(program, content);
      fs::permissions(program, fs::perms{0755});
    }
  } catch (const fs::filesystem_error& error) {
    throw Error(Code::kBadInput,
                fmt::format("cannot write the dry run's files in `{}`: {}", scratch.string(),
                            error.code().message()),
                "set TMPDIR to a writable folder that has room");
  }
}

}  // namespace ppc::tools
