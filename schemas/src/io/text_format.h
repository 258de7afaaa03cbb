// Protobuf's text format, with a line and a column for each error and each field.
#pragma once

#include <google/protobuf/message.h>

#include <optional>
#include <string>

#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/source_map.h"

namespace ppc {

enum class UnknownFields { kRefuse, kSkip };

// Returns the first error, whose location still lacks the file.
std::optional<Diagnostic> ParseTextFormat(const std::string& text, UnknownFields unknown,
                                          google::protobuf::Message& message);

// It reads the text again when first asked, so a file without faults never pays for positions.
SourceMap::Finder TextFinder(std::string text, const google::protobuf::Message& prototype);

}  // namespace ppc
