// Finds the files of a trace, and sorts them into runs.
#include "ppc/schemas/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "io/rank_log.h"
#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/limits.h"

namespace ppc {
namespace {

namespace fs = std::filesystem;

// Takes `prefix` and then a number from the front of `text`.
bool Take(std::string_view& text, std::string_view prefix, int& number) {
  if (!text.starts_with(prefix)) return false;
  const auto [end, error] =
      std::from_chars(text.data() + prefix.size(), text.data() + text.size(), number);
  if (error != std::errc() || number < 0) return false;
  text.remove_prefix(end - text.data());
  return true;
}

struct RankFile {
  int rank = 0;
  int world = 0;
  int run = 1;
  bool is_log = false;
};

// rank-R-of-W[.run-N].jsonl, or .stack
std::optional<RankFile> ParseName(std::string_view name) {
  RankFile file;
  if (!Take(name, "rank-", file.rank) || !Take(name, "-of-", file.world)) return std::nullopt;
  Take(name, ".run-", file.run);
  file.is_log = name == ".jsonl";
  if (file.rank >= file.world || file.world > limits::kWorldSize) return std::nullopt;
  return file.is_log || name == ".stack" ? std::optional(file) : std::nullopt;
}

// Python's faulthandler writes a line for each frame: File "train.py", line 3 in main
CallStack ReadLastStack(const fs::path& path) {
  constexpr int64_t kStackBytes = int64_t{16} << 20;
  CallStack stack;
  std::istringstream lines(fs::is_regular_file(path) ? ReadFile(path, kStackBytes) : "");
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("Stack") && !stack.empty()) break;  // that of a second signal
    const size_t open = line.find('"');
    const size_t close = line.rfind('"');
    if (open == close) continue;
    StackFrame frame{line.substr(open + 1, close - open - 1)};
    std::string_view rest = std::string_view(line).substr(close + 1);
    if (!Take(rest, ", line ", frame.line) || !rest.starts_with(" in ")) continue;
    frame.function = rest.substr(4);
    frame.library = frame.file.find("/lib/python") != std::string::npos ||
                    frame.file.find("-packages/") != std::string::npos;
    const bool past_libraries = !stack.empty() && !stack.back().library;
    if (frame.file.find("/.recorder/") != std::string::npos || frame.file.starts_with("/.ppc/") ||
        frame.file.starts_with("<frozen"))
      continue;
    if (frame.library ? stack.size() < 2 && !past_libraries : stack.size() < 4)
      stack.push_back(std::move(frame));
  }
  return stack;
}

std::vector<fs::path> ListFiles(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry.depth() >= 1) entry.disable_recursion_pending();
    files.push_back(entry->path());
  }
  if (error) {
    throw Error(Code::kBadInput,
                fmt::format("cannot read `{}`: {}", folder.string(), error.message()),
                "check the path and its permissions");
  }
  std::ranges::sort(files);
  return files;
}

TracedRun ReadRun(int world, const std::map<int, fs::path>& logs) {
  TracedRun run;
  run.ranks.resize(world);
  RunIndex index;
  for (const auto& [rank, path] : logs) {
    ReadRankLog(path, rank, run, index);
    RankLog& log = run.ranks[rank];
    if (log.ending != RankLog::Ending::kCutShort) continue;
    log.last_stack = ReadLastStack(fs::path(path).replace_extension(".stack"));
  }
  return run;
}

}  // namespace

bool IsRankFileName(const std::string& name) { return ParseName(name).has_value(); }

Trace ReadTrace(const fs::path& folder) {
  Trace trace{folder};
  std::map<std::pair<int, int>, std::map<int, fs::path>> runs;  // by number and world size
  for (const fs::path& path : ListFiles(folder)) {
    if (path.filename() == kTraceOutcomeFile) ReadOutcome(path, trace);
    const std::optional<RankFile> file = ParseName(path.filename().native());
    if (!file || !file->is_log) continue;
    const auto [known, is_new] = runs[{file->run, file->world}].try_emplace(file->rank, path);
    if (is_new) continue;
    throw Error(Code::kBadInput,
                fmt::format("`{}` and `{}` are both logs of rank {}", known->second.string(),
                            path.string(), file->rank),
                "give the folder of one trace");
  }
  if (runs.empty()) {
    throw Error(Code::kBadInput, fmt::format("`{}` holds no rank's log", folder.string()),
                "give a folder that `ppc record` wrote, for a command that got as far as "
                "torch.distributed.init_process_group");
  }
  for (const auto& [key, logs] : runs) {
    trace.runs.push_back(ReadRun(key.second, logs));
    if (runs.size() > 1)
      trace.runs.back().name = fmt::format("run {} of {} ranks", key.first, key.second);
  }
  return trace;
}

}  // namespace ppc
