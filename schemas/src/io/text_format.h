// Parsing text and JSON protobuf, with a place for each error and each field.
#pragma once

#include <google/protobuf/message.h>

#include <memory>
#include <optional>
#include <string>

#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/source_map.h"

namespace ppc {

enum class UnknownFields { kRefuse, kSkip };

// Each returns the first error, whose location still lacks the file.
std::optional<Diagnostic> ParseTextFormat(const std::string& text, UnknownFields unknown,
                                          google::protobuf::Message& message);
std::optional<Diagnostic> ParseJsonFormat(const std::string& text, UnknownFields unknown,
                                          google::protobuf::Message& message);

// These read the text again when first asked, so a file without faults never pays for places.
SourceMap::Finder TextFinder(std::string text, const google::protobuf::Message& prototype);
SourceMap::Finder JsonFinder(std::string text, const google::protobuf::Message& prototype);

// The remedy for a name that `type` has no field for.
std::string SuggestField(const std::string& name, const google::protobuf::Descriptor& type);
// The remedy for a name that `type` has no value for.
std::string SuggestValue(const std::string& name, const google::protobuf::EnumDescriptor& type);

}  // namespace ppc
