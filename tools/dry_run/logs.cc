#include "dry_run/logs.h"

#include <algorithm>
#include <fstream>

#include "common/paths.h"
#include "common/trace_folder.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/limits.h"

namespace ppc::tools {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kShortestLine = 50;

}  // namespace

Logs::SizeByFile Logs::Sizes() const {
  SizeByFile sizes;
  for (const fs::path& file : TraceFilesIn(folder_)) {
    if (file.extension() != ".jsonl") continue;
    if (const auto size = static_cast<int64_t>(fs::file_size(file))) sizes[file] = size;
  }
  return sizes;
}

int64_t Logs::Bytes() const {
  int64_t bytes = 0;
  for (const auto& [file, size] : Sizes()) bytes += size;
  return bytes;
}

bool Logs::NearlyFull() {
  const auto nearly = [](int64_t limit) { return limit / 10 * 9; };
  const SizeByFile sizes = Sizes();
  int64_t uncounted = 0;
  for (const auto& [file, size] : sizes) {
    if (size > nearly(limits::kLogBytes)) return true;
    uncounted += size - counted_[file];
  }
  if (events_ + uncounted / kShortestLine < nearly(limits::kOperations)) return false;
  for (const auto& [file, size] : sizes) {
    int64_t& counted = counted_[file];
    std::ifstream log(file);
    log.seekg(counted);
    for (std::string line; counted < size && std::getline(log, line) && !log.eof();) {
      counted += std::ssize(line) + 1;
      if (line.starts_with(R"({"event": "post")") || line.starts_with(R"({"event": "wait")"))
        ++events_;
    }
  }
  return events_ > nearly(limits::kOperations);
}

void Logs::CutAtMark() const {
  for (const fs::path& file : TraceFilesIn(folder_)) {
    if (const auto end = ends_.find(file); end != ends_.end()) {
      fs::resize_file(file, end->second);
    } else if (file.extension() != ".stack" || fs::is_empty(file)) {
      fs::remove(file);
    }
  }
}

std::optional<Trace> Logs::Read() const {
  if (Sizes().empty()) return std::nullopt;
  Trace trace = ReadTrace(folder_);
  trace.dry = trace.cut_short = true;
  return trace;
}

void RequireTraceFolder(const fs::path& folder, const std::vector<std::string>& command) try {
  if (!fs::exists(fs::symlink_status(folder))) {
    fs::path outermost = fs::absolute(folder);
    while (!fs::exists(outermost.parent_path())) outermost = outermost.parent_path();
    fs::create_directory(outermost);
    fs::remove(outermost);
    return;
  }
  RequireEmptyOrTrace(folder);
  for (const fs::path& file : TraceFilesIn(folder)) RefuseToOverwrite(command, file, "-o");
  RequireWritable(folder / kTraceOutcomeFile);
} catch (const fs::filesystem_error& error) {
  ThrowUnwritableTrace(folder, error);
}

void KeepTrace(const Logs& logs, const std::string& outcome, const fs::path& folder) try {
  // The earlier trace goes only once the new one is whole, and on the same disk.
  const fs::path incoming = folder / kRecorderFolder / "incoming";
  fs::remove_all(incoming);
  fs::create_directories(incoming);
  for (const fs::path& file : TraceFilesIn(logs.folder()))
    fs::copy_file(file, incoming / file.filename());
  WriteFile(incoming / kTraceOutcomeFile, outcome);
  for (const fs::path& file : TraceFilesIn(folder)) fs::remove(file);
  fs::rename(incoming / kTraceOutcomeFile, folder / kTraceOutcomeFile);
  for (const fs::path& file : TraceFilesIn(incoming)) fs::rename(file, folder / file.filename());
  fs::remove(incoming);
} catch (const fs::filesystem_error& error) {
  ThrowUnwritableTrace(folder, error);
}

}  // namespace ppc::tools
