// The config of DeepSpeed that a launch script itself writes.
#pragma once

#include "frontends/hjson.h"
#include "frontends/shell_script.h"

namespace ppc::importer {

// Nothing if the script writes none, or if ppc cannot tell what it writes and --deepspeed gives a
// file in its place. Throws ppc::Error, also if that file differs from what the script writes.
std::optional<Value> ReadWrittenConfig(const ShellScript& script, Importer& importer);

}  // namespace ppc::importer
