#include "cli/record_command.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "cli/shell_word.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/text.h"
#include "ppc/schemas/trace.h"
#include "record/recorder_files.h"
#include "record/supervise.h"

namespace ppc::tools {
namespace {

namespace fs = std::filesystem;

// It is inside the trace, so that a launcher which passes PYTHONPATH to other nodes finds it there.
constexpr std::string_view kRecorderFolder = ".recorder";
// Holds an earlier trace until the new command has started.
constexpr std::string_view kSetAsideFolder = ".recorder/earlier";

std::vector<fs::path> TraceFilesIn(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (IsRankFileName(name) || name == kTraceOutcomeFile) files.push_back(entry.path());
  }
  return files;
}

void MoveTraceFiles(const fs::path& from, const fs::path& to) {
  fs::create_directories(to);
  for (const fs::path& file : TraceFilesIn(from)) fs::rename(file, to / file.filename());
}

void PrepareFolder(const fs::path& folder) {
  if (fs::absolute(folder).native().find(':') != std::string::npos) {
    throw Error(
        Code::kBadInput,
        fmt::format("the path of `{}` has a `:`, which PYTHONPATH cannot hold", folder.string()),
        "name another folder with -o");
  }
  if (fs::exists(folder) && !(fs::is_directory(folder) &&
                              (fs::is_empty(folder) || fs::exists(folder / kRecorderFolder)))) {
    throw Error(Code::kBadInput, fmt::format("`{}` exists, and is not a trace", folder.string()),
                "name a new or empty folder with -o");
  }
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

CommandEnd RunInto(const fs::path& folder, const RecordArguments& arguments) {
  MoveTraceFiles(folder, folder / kSetAsideFolder);
  CommandEnd end;
  try {
    end = Supervise(arguments.command, arguments.timeout_seconds);
  } catch (const Error&) {
    MoveTraceFiles(folder / kSetAsideFolder, folder);
    throw;
  }
  fs::remove_all(folder / kSetAsideFolder);
  return end;
}

void ReportEnd(const CommandEnd& end, const RecordArguments& arguments, Report& report) {
  const auto logs =
      std::ranges::count(TraceFilesIn(arguments.output), ".jsonl", &fs::path::extension);
  const std::string next =
      fmt::format("run `ppc verify {}`", Printable(ShellWord(arguments.output)));
  const std::string what =
      end.timed_out     ? fmt::format("was stopped after {} seconds", arguments.timeout_seconds)
      : end.interrupted ? "was interrupted"
      : end.status != 0 ? fmt::format("failed with status {}", end.status)
                        : "";
  if (logs == 0) {
    report.diagnostics
        .Error(Code::kRunFailed, "nothing was recorded: no process called init_process_group")
        .Note(what.empty() ? "" : "the command " + what)
        .Help(
            "see the command's output. The recorder is loaded through PYTHONPATH, so the command "
            "must keep that variable, and not give Python -E, -I or -S");
  } else if (!what.empty()) {
    report.diagnostics.Error(Code::kRunFailed, "the command " + what)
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
    const CommandEnd end = RunInto(folder, arguments);
    const Json outcome = {{"command", arguments.command},
                          {"status", end.status},
                          {"timed_out", end.timed_out || end.interrupted}};
    WriteFile(folder / kTraceOutcomeFile, Dump(outcome) + "\n");
    ReportEnd(end, arguments, report);
  } catch (const fs::filesystem_error& error) {
    throw Error(
        Code::kBadInput,
        fmt::format("cannot write the trace `{}`: {}", folder.string(), error.code().message()),
        "name a writable folder with -o");
  }
}

}  // namespace ppc::tools
