// The location of each kind of declaration in a model, labelled as diagnostics name it.
#pragma once

#include <string>

#include "ppc/schemas/source_map.h"

namespace ppc {

enum class Side { kInput, kOutput };

Location LayerPlace(const SourceMap& source, int layer, const std::string& name);
Location MemberPlace(const SourceMap& source, int layer, const std::string& name, Side side,
                     int member);
Location DataPlace(const SourceMap& source, int index, const std::string& name);
Location TiePlace(const SourceMap& source, int index);
Location CollectivePlace(const SourceMap& source, int index, const std::string& name);
Location AssumptionPlace(const SourceMap& source, int index);

}  // namespace ppc
