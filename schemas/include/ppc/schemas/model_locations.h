// The location of each kind of declaration in a model, labelled as diagnostics name it.
#pragma once

#include <string>

#include "ppc/schemas/source_map.h"

namespace ppc {

enum class Side { kInput, kOutput };

Location LocateLayer(const SourceMap& source, int layer, const std::string& name);
Location LocateMember(const SourceMap& source, int layer, const std::string& name, Side side,
                      int member);
// `field` is "limits" or "collectives".
Location LocateInLayer(const SourceMap& source, int layer, const std::string& name,
                       std::string_view field, int index);
Location LocateData(const SourceMap& source, int index, const std::string& name);
Location LocateTie(const SourceMap& source, int index);
Location LocateCollective(const SourceMap& source, int index, const std::string& name);
Location LocateAssumption(const SourceMap& source, int index);

}  // namespace ppc
