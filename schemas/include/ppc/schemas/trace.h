// What `ppc record` or `ppc dry-run` saw each rank do. docs/record.md describes the files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ppc {

struct StackFrame {
  std::string file;
  int line = 0;
  std::string function;
  bool library = false;  // in an installed package, not in the user's own code
};
using CallStack = std::vector<StackFrame>;  // innermost first

struct TracedTensor {
  std::string dtype;  // PyTorch's name, such as "float32"
  std::vector<int64_t> shape;
  auto operator<=>(const TracedTensor&) const = default;
};

// The arguments of a send, a receive or a collective. Ranks are global.
struct TracedCall {
  static constexpr int kNobody = -1;

  std::string op;  // its name in torch.distributed
  int group = 0;   // into TracedRun::groups
  int peer = kNobody;
  int root = kNobody;
  bool any_source = false;  // then `peer` is who turned out to send, if anyone did
  int64_t tag = 0;
  std::string reduce;
  std::vector<TracedTensor> in;
  std::vector<TracedTensor> out;
  std::string handling;  // the exception that was in flight, if any

  bool is_send() const { return op == "send"; }
  bool is_recv() const { return op == "recv"; }
  bool makes_group() const { return op == "new_group" || op == "init_process_group"; }
  auto operator<=>(const TracedCall&) const = default;
};

struct TraceEvent {
  enum class Kind : uint8_t {
    kPost,
    kWait,
    kIgnored,  // a post that PyTorch refused, or a wait that held up only a background thread
  };
  static constexpr uint32_t kNone = UINT32_MAX;

  Kind kind = Kind::kPost;
  bool waited = false;     // of a post
  uint32_t call = 0;       // into TracedRun::calls
  uint32_t post = 0;       // of a wait: the event that it waits for
  uint32_t batch = kNone;  // of a post: the first event of its batch
  uint32_t stack = 0;      // into RankLog::stacks
  int32_t steps_done = 0;  // by the optimizer, before this event
  int64_t microseconds = 0;
};

struct RankLog {
  enum class Ending { kMissing, kCutShort, kRaised, kExited };

  std::string file;
  std::vector<TraceEvent> events;
  std::vector<CallStack> stacks;
  std::vector<std::string> gaps;  // what the recorder could not record
  int32_t steps_done = 0;
  bool counts_steps = false;  // A job that has no optimizer is in no step.

  // The event at which the rank was waiting when its log ends, or whose wait failed.
  std::optional<uint32_t> blocked_at;
  std::string wait_error;

  Ending ending = Ending::kMissing;
  std::string error;     // for kRaised
  CallStack last_stack;  // where it raised, or was when it was told to stop; may be empty
  int64_t last_microseconds = 0;

  // Whether it made every call that it was ever going to make.
  bool complete() const { return ending == Ending::kExited && !blocked_at; }
};

struct TracedGroup {
  std::string name;
  std::vector<int> ranks;
  std::string backend;
  bool eager = false;  // it was given a `device_id`

  bool uses_nccl() const { return backend.find("nccl") != std::string::npos; }
};

// One world, from init_process_group on. A command that restarts or runs two jobs has several.
struct TracedRun {
  std::string name;  // such as "run 2"; empty if it is the only one
  std::vector<TracedGroup> groups;
  std::vector<TracedCall> calls;
  std::vector<RankLog> ranks;
};

struct Trace {
  std::string folder;
  std::vector<TracedRun> runs;
  bool timed_out = false;
  std::optional<int> exit_status;  // of the command, if it is known

  // The rest is for a trace of `ppc dry-run`.
  bool dry = false;
  bool cut_short = false;  // It stopped the ranks, so a log with no end is no fault.
  int steps_covered = 0;   // if it did so after a number of steps
  std::string failure;     // its error, which the logs may not show
};

// What `ppc record` writes beside the logs.
inline constexpr std::string_view kTraceOutcomeFile = "outcome.json";
// Whether a rank wrote a file of this name: its log, or its last stack.
bool IsRankFileName(const std::string& name);

// Reads the logs in a folder and in the folders within it, which may come from several nodes.
// Throws ppc::Error with `bad-input`.
Trace ReadTrace(const std::filesystem::path& folder);

}  // namespace ppc
