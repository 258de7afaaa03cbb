#include "io/rank_log.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

using Json = nlohmann::json;

constexpr int kTraceVersion = 1;
constexpr std::string_view kRecordAgain = "copy the file again, or record the run again";

[[noreturn]] void Refuse(const std::string& file, int line, std::string message,
                         std::string_view help = kRecordAgain) {
  Diagnostics diagnostics;
  diagnostics.Error(Code::kBadInput, std::move(message))
      .At({file, line, 1})
      .Help(std::string(help));
  throw Error(std::move(diagnostics));
}

// Whether the call failed because of another rank, and not because of its own arguments.
bool IsConnectionError(const std::string& error) {
  return std::ranges::any_of(
      std::initializer_list<const char*>{"Connection ", "Timed out", "Application timeout",
                                         "Broken pipe", "Socket ", "remote process", "aborted"},
      [&](const char* words) { return error.find(words) != std::string::npos; });
}

class LogReader {
 public:
  LogReader(int rank, TracedRun& run, RunIndex& index)
      : rank_(rank), run_(run), index_(index), log_(run.ranks[rank]) {}

  void Read(std::string_view text) {
    log_.ending = RankLog::Ending::kCutShort;
    while (!text.empty()) {
      const size_t end = text.find('\n');
      const std::string_view line = text.substr(0, end);
      text.remove_prefix(end == std::string_view::npos ? text.size() : end + 1);
      ++line_;
      if (line.find_first_not_of(" \t") == std::string_view::npos) continue;
      const Json entry = Json::parse(line, nullptr, false);
      if (entry.is_discarded() && end == std::string_view::npos && started_) break;  // mid-write
      if (!entry.is_object()) Fail("is not a JSON object");
      try {
        ReadEntry(entry);
      } catch (const Json::exception&) {
        Fail("lacks a field, or has one of the wrong type");
      }
    }
    if (!started_) Refuse(log_.file, 0, fmt::format("`{}` is empty", log_.file));
    if (log_.ending == RankLog::Ending::kExited && log_.wait_error.empty()) log_.blocked_at.reset();
  }

 private:
  [[noreturn]] void Fail(std::string_view predicate, std::string_view help = kRecordAgain) const {
    Refuse(log_.file, line_,
           fmt::format("line {} of the log of rank {} {}", line_, rank_, predicate), help);
  }

  int64_t Number(const Json& value, int64_t least, int64_t most, std::string_view what) const {
    if (!value.is_number_integer() || value.get<int64_t>() < least || value.get<int64_t>() > most)
      Fail(fmt::format("has an impossible {}", what));
    return value.get<int64_t>();
  }

  template <typename List>
  uint32_t IndexInto(const List& list, const Json& value, std::string_view what) const {
    return static_cast<uint32_t>(Number(value, 0, std::ssize(list) - 1, what));
  }

  void RequireNext(const Json& entry, size_t count) const {
    if (entry.at("id") != count)
      Fail("is out of sequence: a line before it is missing or repeated");
  }

  void ReadEntry(const Json& entry) {
    const auto& event = entry.at("event").get_ref<const std::string&>();
    log_.last_microseconds = entry.at("us").get<int64_t>();
    if (!started_) return ReadStart(entry);
    if (log_.ending != RankLog::Ending::kCutShort) Fail("comes after the end");
    if (event == "post") return ReadPost(entry);
    if (event == "wait") return ReadWait(entry);
    if (event == "done") return ReadDone(entry);
    if (event == "site") return ReadSite(entry);
    if (event == "group") return ReadGroup(entry);
    if (event == "refused") return ReadRefusal(entry);
    if (event == "end") return ReadEnd(entry);
    if (event == "gap") return log_.gaps.push_back(entry.at("why").get<std::string>());
    if (event != "step") Fail("has the unknown event " + Quoted(event));
    log_.steps_done = static_cast<int32_t>(Number(entry.at("count"), 0, INT32_MAX - 1, "step"));
    log_.counts_steps = true;
  }

  void ReadStart(const Json& entry) {
    if (entry.value("format", "") != "ppc-trace") Fail("lacks the format marker");
    if (entry.at("version") != kTraceVersion)
      Fail("has a format version that this ppc does not read", "upgrade ppc");
    started_ = true;
  }

  void ReadSite(const Json& entry) {
    RequireNext(entry, log_.stacks.size());
    CallStack& stack = log_.stacks.emplace_back();
    for (const Json& frame : entry.at("frames")) {
      stack.push_back({frame.at("file").get<std::string>(), frame.at("line").get<int>(),
                       frame.at("function").get<std::string>(), frame.value("library", false)});
    }
  }

  void ReadGroup(const Json& entry) {
    RequireNext(entry, groups_.size());
    TracedGroup group{.name = entry.at("name").get<std::string>(),
                      .backend = entry.at("backend").get<std::string>(),
                      .eager = entry.value("eager", false)};
    for (const Json& rank : entry.at("ranks"))
      group.ranks.push_back(static_cast<int>(IndexInto(run_.ranks, rank, "rank")));
    const std::set<int> distinct(group.ranks.begin(), group.ranks.end());
    if (distinct.size() != group.ranks.size() || !distinct.contains(rank_))
      Fail("has a group that repeats a rank, or lacks this one");
    const auto [known, is_new] =
        index_.groups.try_emplace({group.name, group.ranks}, run_.groups.size());
    if (is_new) run_.groups.push_back(std::move(group));
    groups_.push_back(known->second);
  }

  std::vector<TracedTensor> ReadTensors(const Json& entry, const char* key) const {
    std::vector<TracedTensor> tensors;
    if (!entry.contains(key)) return tensors;
    for (const Json& type : entry.at(key)) {
      TracedTensor& tensor = tensors.emplace_back();
      tensor.dtype = type.at(0).get<std::string>();
      for (const Json& size : type.at(1))
        tensor.shape.push_back(Number(size, 0, INT64_MAX, "size"));
    }
    return tensors;
  }

  int ReadRank(const Json& entry, const char* key) const {
    if (!entry.contains(key)) return TracedCall::kNobody;
    return static_cast<int>(Number(entry.at(key), -1, std::ssize(run_.ranks) - 1, key));
  }

  uint32_t Intern(const TracedCall& call) {
    const auto [known, is_new] = index_.calls.try_emplace(call, run_.calls.size());
    if (is_new) run_.calls.push_back(call);
    return known->second;
  }

  TraceEvent& AddEvent(TraceEvent::Kind kind, const Json& entry) {
    if (++index_.events > limits::kOperations) {
      Fail(fmt::format("is past the limit of {} calls and waits", Grouped(limits::kOperations)),
           "record fewer steps or ranks");
    }
    return log_.events.emplace_back(
        TraceEvent{.kind = kind,
                   .stack = IndexInto(log_.stacks, entry.at("site"), "site"),
                   .steps_done = log_.steps_done,
                   .microseconds = log_.last_microseconds});
  }

  uint32_t PostOf(const Json& id) const { return posts_[IndexInto(posts_, id, "post")]; }
  uint32_t LastEvent() const { return static_cast<uint32_t>(log_.events.size() - 1); }

  void ReadPost(const Json& entry) {
    RequireNext(entry, posts_.size());
    TracedCall call{.op = entry.at("op").get<std::string>(),
                    .group = groups_[IndexInto(groups_, entry.at("group"), "group")],
                    .peer = ReadRank(entry, "peer"),
                    .root = ReadRank(entry, "root"),
                    .tag = entry.value("tag", int64_t{0}),
                    .reduce = entry.value("reduce", ""),
                    .in = ReadTensors(entry, "in"),
                    .out = ReadTensors(entry, "out"),
                    .handling = entry.value("handling", "")};
    call.any_source = call.is_recv() && !entry.contains("peer");
    TraceEvent& event = AddEvent(TraceEvent::Kind::kPost, entry);
    event.call = Intern(call);
    posts_.push_back(LastEvent());
    if (entry.contains("batch")) event.batch = PostOf(entry.at("batch"));
    if (log_.wait_error.empty()) log_.blocked_at.reset();
  }

  void ReadWait(const Json& entry) {
    const uint32_t post = PostOf(entry.at("id"));
    const bool background = entry.value("background", false);
    TraceEvent& event =
        AddEvent(background ? TraceEvent::Kind::kIgnored : TraceEvent::Kind::kWait, entry);
    event.post = post;
    event.call = log_.events[post].call;
    log_.events[post].waited = true;
    if (!background && log_.wait_error.empty()) log_.blocked_at = post;
  }

  void ReadDone(const Json& entry) {
    const uint32_t post = PostOf(entry.at("id"));
    if (entry.contains("error")) return NoteFailedWait(post, entry);
    if (log_.blocked_at == post && log_.wait_error.empty()) log_.blocked_at.reset();
    if (!entry.contains("source")) return;
    TracedCall call = run_.calls[log_.events[post].call];
    const std::vector<int>& members = run_.groups[call.group].ranks;
    call.peer = members[IndexInto(members, entry.at("source"), "source")];
    log_.events[post].call = Intern(call);
  }

  void NoteFailedWait(uint32_t post, const Json& entry) {
    if (!log_.wait_error.empty()) return;
    log_.blocked_at = post;
    log_.wait_error = entry.at("error").get<std::string>();
  }

  void ReadRefusal(const Json& entry) {
    const uint32_t post = PostOf(entry.at("id"));
    if (IsConnectionError(entry.at("error").get<std::string>())) return NoteFailedWait(post, entry);
    log_.events[post].kind = TraceEvent::Kind::kIgnored;
  }

  void ReadEnd(const Json& entry) {
    log_.ending = entry.contains("error") ? RankLog::Ending::kRaised : RankLog::Ending::kExited;
    if (log_.ending == RankLog::Ending::kExited) return;
    log_.error = entry.at("error").get<std::string>();
    log_.last_stack = log_.stacks[IndexInto(log_.stacks, entry.at("site"), "site")];
    // A wait in C++ logs no end, so only the error tells whether the rank got past it.
    if (log_.wait_error.empty() && !IsConnectionError(log_.error)) log_.blocked_at.reset();
  }

  int rank_;
  TracedRun& run_;
  RunIndex& index_;
  RankLog& log_;
  int line_ = 0;
  bool started_ = false;
  std::vector<int> groups_;      // by this log's number: into TracedRun::groups
  std::vector<uint32_t> posts_;  // by this log's number: into RankLog::events
};

std::string ReadText(const std::filesystem::path& path) {
  return DecodeText(ReadFile(path, limits::kLogBytes), path);
}

}  // namespace

void ReadRankLog(const std::filesystem::path& path, int rank, TracedRun& run, RunIndex& index) {
  run.ranks[rank].file = path;
  LogReader(rank, run, index).Read(ReadText(path));
}

void ReadOutcome(const std::filesystem::path& path, Trace& trace) {
  try {
    const Json outcome = Json::parse(ReadText(path));
    trace.timed_out |= outcome.at("timed_out").get<bool>();
    if (trace.exit_status.value_or(0) == 0) trace.exit_status = outcome.at("status").get<int>();
    if (!outcome.contains("dry_run")) return;
    const Json& dry_run = outcome.at("dry_run");
    trace.dry = true;
    trace.cut_short = dry_run.at("cut_short").get<bool>();
    trace.steps_covered = dry_run.at("steps").get<int>();
    trace.failure = dry_run.at("failure").get<std::string>();
  } catch (const Json::exception&) {
    Refuse(path, 0, fmt::format("`{}` is damaged", path.string()), "copy it again, or remove it");
  }
}

}  // namespace ppc
