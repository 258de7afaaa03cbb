#include "dry_run/store.h"

#include <cstdlib>

#include "ppc/schemas/text.h"

namespace ppc::tools {

Store::Replies Store::Serve(ClientId client, const Header& request, std::string_view payload) {
  const std::string verb = request.at("verb");
  if (verb == "count") return {{client, MakeFrame({{"value", values_.size()}})}};
  const std::string key = request.at("key");
  Replies replies;
  if (verb == "get") {
    waiting_[key].push_back(client);
  } else {
    replies.emplace_back(client, Apply(verb, key, request, payload));
  }
  const auto value = values_.find(key);
  const auto readers = waiting_.find(key);
  if (value == values_.end() || readers == waiting_.end()) return replies;
  const Frame frame = MakeFrame(Header::object(), value->second);
  for (const ClientId reader : readers->second) replies.emplace_back(reader, frame);
  waiting_.erase(readers);
  return replies;
}

Frame Store::Apply(const std::string& verb, const std::string& key, const Header& request,
                   std::string_view payload) {
  if (verb == "check") return MakeFrame({{"found", values_.contains(key)}});
  if (verb == "delete") return MakeFrame({{"found", values_.erase(key) > 0}});
  if (verb == "add") return Add(key, request.at("amount"));
  if (verb == "compare_set") {
    const size_t size = request.at("expected_size");
    if (size > payload.size()) ThrowMalformed("`expected_size` is past the payload");
    return CompareSet(key, payload.substr(0, size), payload.substr(size));
  }
  if (verb == "set") {
    values_[key] = payload;
  } else if (verb == "append") {
    values_[key] += payload;
  } else {
    ThrowMalformed("a store has no verb " + Quoted(verb));
  }
  return MakeFrame(Header::object());
}

Frame Store::Add(const std::string& key, int64_t amount) {
  std::string& text = values_[key];
  int64_t sum = 0;
  __builtin_add_overflow(std::strtoll(text.c_str(), nullptr, 10), amount, &sum);  // It wraps.
  text = std::to_string(sum);
  return MakeFrame({{"value", sum}});
}

Frame Store::CompareSet(const std::string& key, std::string_view expected,
                        std::string_view desired) {
  if (!values_.contains(key) && !expected.empty()) return MakeFrame(Header::object(), expected);
  std::string& value = values_[key];
  if (value == expected) value = desired;
  return MakeFrame(Header::object(), value);
}

}  // namespace ppc::tools
