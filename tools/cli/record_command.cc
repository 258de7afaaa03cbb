#include "cli/record_command.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "cli/shell_word.h"
#include "common/paths.h"
#include "common/trace_folder.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/text.h"
#include "ppc/schemas/trace.h"
#include "record/recorder_files.h"
#include "record/supervise.h"

namespace ppc::tools {
namespace {

namespace fs = std::filesystem;

// An earlier trace stays in place until there is something to replace it with, whatever becomes of
// this process. Its files are listed here. The first rank to start a log renames the list while it
// moves them aside, and then removes it.
constexpr std::string_view kListToReplace = ".recorder/to-replace";
constexpr std::string_view kListBeingReplaced = ".recorder/replacing";
constexpr std::string_view kSetAsideFolder = ".recorder/earlier";
// For a run without communication, which gives way to an earlier trace that has some.
constexpr std::string_view kEmptyRunFolder = ".recorder/empty";

int64_t CountLogs(const fs::path& folder) {
  return std::ranges::count(TraceFilesIn(folder), ".jsonl", &fs::path::extension);
}

bool HasCommunication(const fs::path& folder) {
  if (!fs::exists(folder)) return false;
  for (const fs::path& file : TraceFilesIn(folder)) {
    if (file.extension() != ".jsonl") continue;
    std::ifstream log(file);
    for (std::string line; std::getline(log, line);) {
      if (line.starts_with(R"({"event": "post")")) return true;
    }
  }
  return false;
}

void MoveTrace(const fs::path& from, const fs::path& to) {
  fs::create_directories(to);
  for (const fs::path& file : TraceFilesIn(from)) fs::rename(file, to / file.filename());
}

// Says whether the earlier trace took its place again.
bool RestoreEarlierTrace(const fs::path& folder) {
  if (HasCommunication(folder) || !HasCommunication(folder / kSetAsideFolder)) return false;
  fs::remove_all(folder / kEmptyRunFolder);
  MoveTrace(folder, folder / kEmptyRunFolder);
  MoveTrace(folder / kSetAsideFolder, folder);
  fs::remove(folder / kSetAsideFolder);
  return true;
}

void PrepareFolder(const fs::path& folder) {
  if (fs::absolute(folder).native().find(':') != std::string::npos) {
    throw Error(
        Code::kBadInput,
        fmt::format("the path of `{}` has a `:`, which PYTHONPATH cannot hold", folder.string()),
        "name another folder with -o");
  }
  if (fs::exists(folder)) RequireEmptyOrTrace(folder);
  fs::create_directories(folder / kRecorderFolder);
  for (const RecorderFile& file : RecorderFiles())
    WriteFile(folder / kRecorderFolder / file.name, file.text);
}

void PutOnPythonPath(const fs::path& folder) {
  std::string path = fs::canonical(folder);
  if (const char* old = std::getenv("PYTHONPATH"); old != nullptr && *old != '\0')
    path += fmt::format(":{}", old);
  setenv("PYTHONPATH", path.c_str(), 1);
}

// Puts back what a rank had moved when it was killed. No log was started by then.
void UndoHalfReplacement(const fs::path& folder) {
  if (!fs::exists(folder / kListBeingReplaced)) return;
  std::istringstream names(ReadFile(folder / kListBeingReplaced, int64_t{1} << 30));
  for (std::string name; names >> name;) {
    const fs::path aside = folder / kSetAsideFolder / name;
    if (!fs::exists(folder / name) && fs::exists(aside)) fs::rename(aside, folder / name);
  }
  fs::rename(folder / kListBeingReplaced, folder / kListToReplace);
}

void ListEarlierTrace(const fs::path& folder, const std::vector<std::string>& command) {
  UndoHalfReplacement(folder);
  fs::remove(folder / kListToReplace);
  RestoreEarlierTrace(folder);  // The last `ppc record` may have been killed before it could.
  if (CountLogs(folder) == 0) {
    fs::remove(folder / kTraceOutcomeFile);
    return;
  }
  std::string names;
  for (const fs::path& file : TraceFilesIn(folder)) {
    RefuseToOverwrite(command, file, "-o");
    names += file.filename().string() + "\n";
  }
  WriteFile(folder / kListToReplace, names);
}

struct Recorded {
  int64_t logs = 0;
  bool gave_way = false;  // to the earlier trace
};

Recorded Conclude(const fs::path& folder, const CommandEnd& end,
                  const std::vector<std::string>& command) {
  UndoHalfReplacement(folder);
  if (fs::remove(folder / kListToReplace)) return {};
  const Json outcome = {{"command", command},
                        {"status", end.status},
                        {"timed_out", end.timed_out || end.interrupted}};
  WriteFile(folder / kTraceOutcomeFile, Dump(outcome) + "\n");
  const int64_t logs = CountLogs(folder);
  if (RestoreEarlierTrace(folder)) return {.logs = logs, .gave_way = true};
  fs::remove_all(folder / kEmptyRunFolder);
  if (logs > 0 && end.status == 0 && !end.timed_out && !end.interrupted)
    fs::remove_all(folder / kSetAsideFolder);
  return {.logs = logs};
}

void ReportEnd(const CommandEnd& end, const Recorded& recorded, const RecordArguments& arguments,
               Report& report) {
  const fs::path folder = arguments.output;
  const auto [logs, gave_way] = recorded;
  const std::string trace = gave_way ? (folder / kEmptyRunFolder).string() : arguments.output;
  const std::string next = fmt::format("run `ppc verify {}`", Printable(ShellWord(trace)));
  const std::string what =
      end.timed_out     ? fmt::format("was stopped after {} seconds", arguments.timeout_seconds)
      : end.interrupted ? "was interrupted"
      : end.status != 0 ? fmt::format("failed with status {}", end.status)
                        : "";
  if (logs == 0) {
    report.diagnostics
        .Error(Code::kRunFailed, "nothing was recorded: no process called init_process_group")
        .Note(what.empty() ? "" : "the command " + what)
        .Note(CountLogs(folder) == 0
                  ? ""
                  : fmt::format("`{}` still holds the earlier trace", arguments.output))
        .Help(
            "see the command's output. The recorder is loaded through PYTHONPATH, so the command "
            "must keep that variable, and run Python 3.11 or later without -E, -I or -S");
  } else if (gave_way) {
    report.diagnostics.Error(Code::kRunFailed, "no communication was recorded")
        .Note(what.empty() ? "" : "the command " + what)
        .Note(fmt::format("`{}` still holds the earlier trace", arguments.output))
        .Help(fmt::format("{} left a log; {} for this run", Count(logs, "rank"), next));
  } else if (!what.empty()) {
    const fs::path aside = folder / kSetAsideFolder;
    report.diagnostics.Error(Code::kRunFailed, "the command " + what)
        .Note(fs::exists(aside) ? fmt::format("the earlier trace is in `{}`", aside.string()) : "")
        .Help(fmt::format("{} left a log; {} for the cause", Count(logs, "rank"), next));
  } else {
    report.text = fmt::format("recorded {}; now {}\n", Count(logs, "rank"), next);
  }
}

}  // namespace

void RecordCommand(const RecordArguments& arguments, Report& report) {
  const fs::path folder = arguments.output;
  try {
    PrepareFolder(folder);
    PutOnPythonPath(folder / kRecorderFolder);
    ListEarlierTrace(folder, arguments.command);
    const CommandEnd end = Supervise(arguments.command, arguments.timeout_seconds);
    ReportEnd(end, Conclude(folder, end, arguments.command), arguments, report);
  } catch (const fs::filesystem_error& error) {
    ThrowUnwritableTrace(folder, error);
  }
}

}  // namespace ppc::tools
