// An exhaustive explorer of interleavings, to check the verifier against. It shares no code with
// it: it knows no matching and no graph, and moves messages through queues one step at a time.
#pragma once

#include <string>
#include <vector>

namespace ppc::test {

struct Call {
  enum Kind { kSend, kRecv, kCollective };
  Kind kind = kSend;
  int peer = 0;
  std::string label = {};  // of a collective: calls with different labels never meet
};

struct Statement {
  enum Kind { kCompute, kPost, kWait };
  Kind kind = kCompute;
  int communicator = 0;
  std::vector<Call> calls;  // one group
  int post = 0;             // for a wait: an earlier statement of this rank
};

struct Script {
  std::vector<std::vector<Statement>> ranks;
  std::vector<std::vector<int>> members;  // of each communicator
};

enum class Transport { kStrict, kEagerStreams, kLazyStreams, kPosted, kBuffered };

// Whether any interleaving ends with something left undone.
bool CanHang(const Script& script, Transport transport);

}  // namespace ppc::test
