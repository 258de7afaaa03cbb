// The hub sees all ranks of a dry run. It carries their calls, and knows at once when they are
// stuck. Its client is python/recorder/_ppc_dry/hub.py.
//
// A frame is a header's length and a payload's (u32, little endian), a JSON object, and the
// payload. Each thread has a connection. The hub speaks only in reply to an *ask*, and any ask may
// get {stop: true}: the process then tells its last `memory`, and exits with no end in its log.
// `frames` are as in a log. `threads` counts the process's Python threads. `step` is steps done.
//
// Who is there
//   tell hello {process, main}   comes first. A process is gone when its main connection closes
//   ask  launch {job, tasks, nodes}   the tasks on all nodes. Each node's launcher may repeat it
//   tell task_end {job, task, status}
//   ask  join {world, rank, size, job, task, node}   from now on the process is that rank
// Calls, within the process's world. An `id` is unique in the process
//   tell meet {id, key, index, members, signature} + payload
//   tell send {id, channel, from, signature} + payload   complete once a recv has matched it
//   tell recv {id, channel, from, signature}   in order for each `from`, which is -1 for anyone
//   ask  wait {id, threads} -> {sizes, from} + the members' payloads, or the sender's
//   ask  poll {id} -> {done}
//   ask  store {scope, verb, key}, with these verbs:
//          set, append + payload      get {threads, frames} -> payload, once it is set
//          check, delete -> {found}   add {amount}, count -> {value}
//          compare_set {expected_size} + expected and desired -> payload
// Progress
//   tell step {count, forwards}
//   ask  pause {forwards} -> {go: true}, or {end: true} to log a normal end. It has done --steps
// Facts, from any process
//   tell read {frames, what}   a stand-in value was read on the host
//   tell finite_test {frames, step, backward}
//   tell overflow_seen {frames}   in the second pass, that test saw one
//   tell memory {peak, step, frames, parts: {NAME: bytes}, lines: [{file, line, bytes}],
//                devices: {NAME: bytes}}
//   tell out_of_memory {frames, step, requested, live}
//   tell raised {error, frames, rank, doubt, help}   with a doubt, probably the dry run's doing
//   tell assume {text}
// Verdicts, which stop the run, as do signatures that meet and differ
//   tell refuse {code, message, help}
//   tell undecided {message, help, frames}
#pragma once

#include <chrono>

#include "dry_run/facts.h"
#include "dry_run/store.h"

namespace ppc::tools {

class Hub : private Server::Listener {
 public:
  struct Rules {
    int steps = 0;
    bool second_pass = false;
    bool first_went_past_steps = false;
    std::set<int> first_paused;  // the ranks that got as far as their next step, in the first pass
    int64_t available_memory = 0;  // of this machine, before the job began
  };

  Hub(const std::filesystem::path& socket, Rules rules, Facts& facts);

  // Returns whether anything happened.
  bool Serve(int milliseconds) { return server_.Serve(milliseconds); }

  // If all ranks wait, how long the job must stay idle to show that nothing else will free them.
  std::optional<std::chrono::seconds> Standstill() const;
  // Stops the run at a standstill, or lets the ranks that have paused go on.
  void Resolve();

  // Only the first stop counts. From then on no ask is answered, until Dismiss.
  void Halt(Stop why);
  void Refuse(Diagnostic refusal);
  void Dismiss();
  // Whether those that were dismissed have gone, and the launcher has told how the others ended.
  bool Settled() const;

 private:
  struct Job {
    int tasks = 0;
    std::set<int> joined;
    std::set<int> ended;
  };
  struct World {
    int size = 0;
    std::set<int> ranks;
    std::set<int> nodes;
    const Job* job = nullptr;  // if each rank is one of its tasks
    Meetings meetings;
  };
  struct Process {
    int pid = 0;
    World* world = nullptr;
    std::unordered_map<int64_t, std::shared_ptr<Result>> posts;
    std::set<ClientId> asking;
  };
  struct Ask {
    Waiter waiter;
    int threads = 1;
    std::optional<int64_t> post;
    bool collective = false;
  };
  struct Caller {
    ProcessId process = 0;
    bool main = false;
    Ask ask;  // its latest
  };

  void OnFrame(ClientId client, const Header& header, std::string_view payload) override;
  void OnClose(ClientId client) override;
  void Dispatch(ClientId client, const Header& message, std::string_view payload);
  void ServeAsk(ClientId client, const std::string& op, const Header& message,
                std::string_view payload);
  void Answer(ClientId client, Frame reply);
  void AnswerPaused(const char* word);

  void Greet(ClientId client, const Header& message);
  void Admit(int64_t ranks);
  void Launch(const Header& message);
  void EndTask(const Header& message);
  void Join(ProcessId id, const Header& message);
  void AddPost(ProcessId id, const std::string& op, const Header& message,
               std::string_view payload);
  void Wait(ClientId client, const Header& message);
  std::vector<const Ask*> Asks() const;
  int TasksToCome() const;

  Rules rules_;
  Facts& facts_;
  std::unordered_map<ClientId, Caller> callers_;
  std::vector<Process> processes_;
  std::unordered_map<int, ProcessId> by_pid_;  // those that live
  std::set<ProcessId> members_;                // live ranks, and processes that train alone
  std::map<std::string, Job> jobs_;
  // By name and size. A rank that joins again starts the next one, as it starts its next log.
  std::map<std::pair<std::string, int>, std::deque<World>> worlds_;
  std::map<std::pair<int, int>, int> logs_;  // how many, by rank and size
  std::map<std::string, Store> stores_;
  int extensions_ = 0;
  bool ended_paused_ = false;
  bool dismissed_ = false;
  Server server_;
};

}  // namespace ppc::tools
