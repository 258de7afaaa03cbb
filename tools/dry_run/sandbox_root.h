// The file system that the job sees.
#pragma once

#include <filesystem>

#include "dry_run/sandbox_host.h"

namespace ppc::tools {

// Builds it, and moves there for good. The caller is the first process of new namespaces.
void EnterNewRoot(const Host& host, const std::filesystem::path& scratch);

}  // namespace ppc::tools
