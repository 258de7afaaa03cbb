// The keys and values of one of the job's c10d stores, with the rules of TCPStore.
#pragma once

#include <utility>
#include <vector>

#include "dry_run/server.h"

namespace ppc::tools {

class Store {
 public:
  using Replies = std::vector<std::pair<ClientId, Frame>>;

  // The reply, unless it is to a `get` that must wait, and those to the `get`s that it frees.
  Replies Serve(ClientId client, const Header& request, std::string_view payload);

 private:
  Frame Apply(const std::string& verb, const std::string& key, const Header& request,
              std::string_view payload);
  Frame Add(const std::string& key, int64_t amount);
  Frame CompareSet(const std::string& key, std::string_view expected, std::string_view desired);

  std::unordered_map<std::string, std::string> values_;
  std::unordered_map<std::string, std::vector<ClientId>> waiting_;
};

}  // namespace ppc::tools
