// Reads Hjson, the superset of JSON that DeepSpeed's configs are written in.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ppc/schemas/diagnostic.h"

namespace ppc::importer {

struct Value {
  enum class Kind { kNull, kBool, kNumber, kString, kArray, kObject };

  Kind kind = Kind::kNull;
  std::string key;
  std::string text;   // of a scalar; a string's is without quotes and escapes
  bool bare = false;  // a string that had no quotes
  std::vector<Value> members;
  Location where;  // its label is the path, such as `fp16.enabled`

  // The member at a dotted path, unless it is absent, null or "auto".
  const Value* Find(std::string_view path) const;
  // These throw ppc::Error if the member has another type, or is out of range.
  std::optional<int64_t> Integer(std::string_view path, int64_t least = 1) const;
  std::optional<bool> Boolean(std::string_view path) const;
  std::optional<std::string> String(std::string_view path) const;
};

// The object that a file holds. Throws ppc::Error, also for a repeated key.
Value ReadHjson(const std::string& path);
Value ParseHjson(std::string text, const std::string& name);

}  // namespace ppc::importer
