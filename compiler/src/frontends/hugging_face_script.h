// What the build embeds for the configs that transformers must read.
#pragma once

namespace ppc::importer {

const char* DescriberScript();  // python/describer/describe_model.py
const char* BuildPython();      // the interpreter that the build found; it may be gone

}  // namespace ppc::importer
