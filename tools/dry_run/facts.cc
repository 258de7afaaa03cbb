#include "dry_run/facts.h"

#include <algorithm>

#include "ppc/verifier/trace_wording.h"

namespace ppc::tools {
namespace {

int StepUnderWay(const Header& message) { return message.at("step").get<int>() + 1; }

MemoryPeak ReadPeak(const Header& message) {
  MemoryPeak peak{message.at("peak"), StepUnderWay(message), ReadFrames(message)};
  for (const auto& [name, bytes] : message.at("parts").items())
    peak.parts.emplace_back(name, bytes);
  for (const Header& line : message.at("lines"))
    peak.lines.push_back({FromHere(line.at("file")), line.at("line"), line.at("bytes")});
  std::ranges::stable_sort(peak.parts, std::greater(), [](auto& part) { return part.second; });
  std::ranges::stable_sort(peak.lines, std::greater(), &MemoryPeak::Line::bytes);
  return peak;
}

}  // namespace

CallStack ReadFrames(const Header& message) {
  CallStack frames;
  if (!message.contains("frames")) return frames;
  for (const Header& frame : message.at("frames")) {
    frames.push_back(
        {frame.at("file"), frame.at("line"), frame.at("function"), frame.value("library", false)});
  }
  return frames;
}

std::string TextOr(const Header& message, const char* field) {
  const auto found = message.find(field);
  return found == message.end() || found->is_null() ? "" : found->get<std::string>();
}

std::optional<int> NumberOr(const Header& message, const char* field) {
  const auto found = message.find(field);
  if (found == message.end() || found->is_null()) return std::nullopt;
  return found->get<int>();
}

Place PlaceOf(const CallStack& frames) {
  Location where = LocateStack(frames, "");
  return {std::move(where.file), where.line};
}

bool Facts::Note(ProcessId process, const std::string& op, const Header& message) {
  ProcessFacts& own = processes[process];
  if (op == "step") {
    if (stop) return true;  // The logs end at the stop.
    own.steps_done = message.at("count");
    own.step_forwards = std::max(own.step_forwards, NumberOr(message, "forwards").value_or(1));
    steps_done = std::max(steps_done, own.steps_done);
  } else if (op == "memory") {
    own.memory = ReadPeak(message);
    if (message.contains("devices")) message.at("devices").get_to(own.memory->devices);
  } else if (op == "out_of_memory") {
    if (own.overrun) return true;
    own.overrun = {ReadFrames(message), StepUnderWay(message), message.at("requested"),
                   message.at("live")};
  } else if (op == "read") {
    CallStack frames = ReadFrames(message);
    StandInRead& read = reads[{PlaceOf(frames), message.at("what")}];
    if (read.processes.empty()) read.frames = std::move(frames);
    read.processes.insert(process);
  } else if (op == "finite_test") {
    finite_tests.push_back(
        {process, PlaceOf(ReadFrames(message)), message.at("step"), message.at("backward")});
  } else if (op == "overflow_seen") {
    overflows_seen.insert(PlaceOf(ReadFrames(message)));
  } else if (op == "assume") {
    const std::string text = message.at("text");
    if (std::ranges::find(assumed, text) == assumed.end()) assumed.push_back(text);
  } else if (op == "raised") {
    if (stop) return true;  // The stop may have caused it.
    raised.push_back({process, own.rank ? own.rank : NumberOr(message, "rank"), message.at("error"),
                      ReadFrames(message), TextOr(message, "doubt"), TextOr(message, "help")});
  } else {
    return false;
  }
  return true;
}

}  // namespace ppc::tools
