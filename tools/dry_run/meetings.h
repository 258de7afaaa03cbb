// Pairs up the collectives and messages of one world.
#pragma once

#include <optional>
#include <vector>

#include "dry_run/server.h"

namespace ppc::tools {

// What a post comes to. The members of a collective share one, which goes when all have read it.
struct Result {
  bool collective = false;
  Frame reply;  // once it is complete
  std::vector<ClientId> waiting;
};

struct Post {
  int rank = 0;
  std::string signature;
  std::string payload;
};

// Two posts that meet and disagree. They never complete.
struct Mismatch {
  Post one;
  Post other;
};

class Meetings {
 public:
  struct Posted {
    std::shared_ptr<Result> result;
    std::vector<std::shared_ptr<Result>> completed;
    std::optional<Mismatch> mismatch;
  };

  Posted Meet(const std::string& key, int index, int members, Post post);
  Posted Send(const std::string& channel, int from, Post post);
  Posted Receive(const std::string& channel, int from, Post post);  // from anyone, if negative

 private:
  struct Meeting {
    std::shared_ptr<Result> result;
    Post first;  // without its payload
    std::vector<std::optional<std::string>> payloads;
    int absent = 0;
  };
  struct End {
    std::shared_ptr<Result> result;
    int from = 0;
    Post post;
  };
  struct Channel {
    std::deque<End> sends;
    std::deque<End> receives;
  };

  static void Deliver(End send, End receive, Posted& posted);

  std::unordered_map<std::string, std::vector<Meeting>> open_;  // by key, the oldest first
  std::unordered_map<std::string, Channel> channels_;
};

}  // namespace ppc::tools
