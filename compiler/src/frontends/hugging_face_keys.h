// The keys of a Hugging Face config, with the values that transformers gives to absent ones.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "frontends/hjson.h"

namespace ppc::importer {

// A setting of a family. Without a name it is a constant.
struct Key {
  std::string_view names;  // separated by spaces; the first that the config has counts
  int64_t absent = 0;
};

// A key that is null gives 0, or false, whatever its default. Each throws ppc::Error for a value
// of the wrong type.
class ConfigKeys {
 public:
  explicit ConfigKeys(const Value& config) : config_(config) {}

  const Value* Find(const Key& key) const;  // also one that is null
  const Location& Where(const Key& key) const;
  int64_t Size(const Key& key, int64_t least = 1);
  int64_t RequiredSize(const Key& key);  // never 0
  bool IsOn(const Key& key) const;
  bool IsAboveZero(const Key& key) const;
  const Value* List(std::string_view name, Value::Kind of) const;  // null if there is none

  // The sizes that were read and absent, such as "`head_dim` is 128".
  const std::vector<std::string>& defaults() const { return defaults_; }

 private:
  const Value& config_;
  std::vector<std::string> defaults_;
};

}  // namespace ppc::importer
