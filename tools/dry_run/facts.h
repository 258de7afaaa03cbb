// What the hub learns in one pass, beside the ranks' logs.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "dry_run/meetings.h"
#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/trace.h"

namespace ppc::tools {

struct MemoryPeak {
  struct Line {
    std::string file;
    int line = 0;
    int64_t bytes = 0;
  };
  int64_t bytes = 0;
  int step = 0;  // from 1
  CallStack frames;
  std::vector<std::pair<std::string, int64_t>> parts;  // the largest first, as are the lines
  std::vector<Line> lines;
  std::map<std::string, int64_t> devices;  // its peak on each device that it used, by name
};

// The first allocation that went over the device's memory.
struct Overrun {
  CallStack frames;
  int step = 0;
  int64_t requested = 0;
  int64_t live = 0;
};

struct ProcessFacts {
  std::optional<int> rank;                          // once it has joined
  std::string log;                                  // the name of its latest log
  std::optional<std::pair<std::string, int>> task;  // its job, and its index there
  int steps_done = 0;
  int step_forwards = 1;            // the most calls of the model in one step
  std::optional<int64_t> forwards;  // at its last pause
  std::optional<MemoryPeak> memory;
  std::optional<Overrun> overrun;
};

// Processes go by their index in Facts::processes.
using ProcessId = int;

struct Raised {
  ProcessId process = 0;
  std::optional<int> rank;  // the one that it has, or would have had
  std::string error;
  CallStack frames;
  std::string doubt;  // why it is probably the dry run's doing
  std::string help;
};

struct FailedTask {
  std::pair<std::string, int> task;
  int status = 0;
  bool joined = false;
};

// A line of the job's own code, or failing that of a library.
using Place = std::pair<std::string, int>;
Place PlaceOf(const CallStack& frames);

struct StandInRead {
  CallStack frames;
  std::set<ProcessId> processes;
};

struct FiniteTest {
  ProcessId process = 0;
  Place place;
  int steps_done = 0;
  bool backward = false;
};

// A process that waited when the run was stopped.
struct Waiter {
  ProcessId process = 0;
  bool paused = false;
  std::optional<std::string> key;  // in a store
  CallStack frames;                // only with a key
};

enum class Stop {
  kEnded,    // the command, by itself
  kRefused,  // or undecided: see Facts::refusal
  kMismatch,
  kStuck,
  kFault,  // the logs so far show one, or a rank has raised
  kSteps,
  kLogsFull,
  kTimedOut,
  kInterrupted,
};

struct Facts {
  // Takes a message that only tells a fact. Returns false for any other.
  bool Note(ProcessId process, const std::string& op, const Header& message);

  std::vector<ProcessFacts> processes;
  int ranks = 0;  // of the largest world
  int nodes = 1;  // of the largest job
  int joined = 0;
  int steps_done = 0;  // by the rank that has done most
  int64_t calls = 0;

  std::map<std::pair<Place, std::string>, StandInRead> reads;  // by place and kind
  std::vector<FiniteTest> finite_tests;
  std::set<Place> overflows_seen;
  std::vector<std::string> assumed;

  // These three are in the order of time.
  std::vector<Raised> raised;
  std::vector<FailedTask> failed_tasks;
  std::vector<ProcessId> departed;  // ranks that were gone before the stop

  std::optional<Stop> stop;
  std::optional<Diagnostic> refusal;
  std::optional<Mismatch> mismatch;
  std::vector<Waiter> waiters;
  std::vector<ProcessId> busy;  // ranks, or processes that train alone, that did not wait
  bool went_past_steps = false;
  std::optional<int> status;  // of the command, if it ended by itself
};

CallStack ReadFrames(const Header& message);
// A field that may also be null or absent.
std::string TextOr(const Header& message, const char* field);
std::optional<int> NumberOr(const Header& message, const char* field);

}  // namespace ppc::tools
