// Checks and parses one collective, of the trainer or of a layer.
#pragma once

#include "model/scope.h"
#include "ppc/v1/model.pb.h"

namespace ppc {

// One with no name is called by its index, as "#0".
std::string NameOf(const v1::Collective& given, int index);

// `scope` is kCollectives or kLayerCollectives.
CollectiveSpec AnalyzeCollective(const v1::Collective& given, int index, Scope scope,
                                 const Job& job, const Location& where, Diagnostics& out);

}  // namespace ppc
