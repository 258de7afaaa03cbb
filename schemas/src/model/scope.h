// Parses a model's expressions and tensors, under the rules for where each name may be used.
#pragma once

#include <optional>
#include <string>

#include "ppc/schemas/job.h"

namespace ppc {

enum class Scope { kSizes, kLayers, kCollectives, kLayerCollectives, kAssumptions };

bool IsBuiltInName(const std::string& name);
// Whether `name`, which is built in or declared, may be used in `scope`.
bool Allows(Scope scope, const std::string& name, const Job& job);

// Each reports its faults at `where`. The job needs only its sizes and symbols.
std::optional<Expr> AnalyzeExpression(const std::string& text, Scope scope, const Job& job,
                                      const Location& where, Diagnostics& out);
std::optional<TensorType> AnalyzeTensor(const v1::Tensor& tensor, Scope scope, const Job& job,
                                        const Location& where, Diagnostics& out);

}  // namespace ppc
