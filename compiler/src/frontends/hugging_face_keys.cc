#include "frontends/hugging_face_keys.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "frontends/facts.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

using Kind = Value::Kind;

// The name under which transformers saves the key.
std::string_view LastName(const Key& key) { return key.names.substr(key.names.rfind(' ') + 1); }

[[noreturn]] void RefuseValue(const Value& value, std::string_view wanted) {
  Refuse(value.where, fmt::format("{} must be {}", value.where.label, wanted),
         "correct the value, or give the config.json that was saved with the model");
}

}  // namespace

const Value* ConfigKeys::Find(const Key& key) const {
  const Value* null = nullptr;
  for (std::string_view rest = key.names; !rest.empty();) {
    const std::string_view name = rest.substr(0, rest.find(' '));
    rest.remove_prefix(std::min(rest.size(), name.size() + 1));
    const auto member = std::ranges::find(config_.members, name, &Value::key);
    if (member == config_.members.end()) continue;
    if (member->kind != Kind::kNull) return &*member;
    null = &*member;
  }
  return null;
}

const Location& ConfigKeys::Where(const Key& key) const {
  const Value* value = Find(key);
  return value != nullptr ? value->where : config_.where;
}

int64_t ConfigKeys::Size(const Key& key, int64_t least) {
  const Value* value = Find(key);
  if (value == nullptr) {
    const std::string note = fmt::format("{} is {}", Quoted(LastName(key)), key.absent);
    if (!key.names.empty() && key.absent > 1 && std::ranges::count(defaults_, note) == 0)
      defaults_.push_back(note);
    return key.absent;
  }
  if (value->kind == Kind::kNull) return 0;
  if (value->kind != Kind::kNumber) RefuseValue(*value, "a whole number, without quotes");
  return config_.Integer(value->key, least).value_or(0);
}

int64_t ConfigKeys::RequiredSize(const Key& key) {
  if (const int64_t size = Size(key); size != 0) return size;
  Refuse(Where(key), fmt::format("{} has no value, and the model needs one", Quoted(LastName(key))),
         "add it, or give the config.json that was saved with the model");
}

bool ConfigKeys::IsOn(const Key& key) const {
  const Value* value = Find(key);
  if (value == nullptr) return key.absent != 0;
  if (value->kind == Kind::kString) RefuseValue(*value, "true or false, without quotes");
  return config_.Boolean(value->key).value_or(false);
}

bool ConfigKeys::IsAboveZero(const Key& key) const {
  const Value* value = Find(key);
  if (value == nullptr) return key.absent != 0;
  if (value->kind == Kind::kNull) return false;
  if (value->kind != Kind::kNumber) RefuseValue(*value, "a number");
  return std::strtod(value->text.c_str(), nullptr) > 0;
}

const Value* ConfigKeys::List(std::string_view name, Kind of) const {
  const Value* list = Find({name});
  if (list == nullptr || list->kind == Kind::kNull) return nullptr;
  const auto fits = [&](const Value& each) {
    return each.kind == of && (of != Kind::kNumber || ParseInteger(each.text));
  };
  if (list->kind != Kind::kArray || !std::ranges::all_of(list->members, fits))
    RefuseValue(*list, of == Kind::kNumber ? "a list of whole numbers" : "a list of strings");
  return list;
}

}  // namespace ppc::importer
