// The ranks' logs while a dry run writes them, and as the trace that it may keep.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ppc/schemas/trace.h"

namespace ppc::tools {

class Logs {
 public:
  explicit Logs(std::filesystem::path folder) : folder_(std::move(folder)) {}

  const std::filesystem::path& folder() const { return folder_; }
  // Whether they are about to outgrow what the verifier reads.
  bool NearlyFull();
  int64_t Bytes() const;

  // What a rank logs after the stop, such as an exit on SIGTERM, is not the job's own doing.
  void MarkEnd() { ends_ = Sizes(); }
  void CutAtMark() const;

  // As the start of a run. Nothing if no rank has a log.
  std::optional<Trace> Read() const;

 private:
  using SizeByFile = std::map<std::filesystem::path, int64_t>;
  SizeByFile Sizes() const;

  std::filesystem::path folder_;
  SizeByFile ends_;
  SizeByFile counted_;
  int64_t events_ = 0;
};

// Throws unless `folder` is new, empty or a trace, and can be written. It changes nothing.
void RequireTraceFolder(const std::filesystem::path& folder,
                        const std::vector<std::string>& command);
// Copies the logs there, in place of an earlier trace.
void KeepTrace(const Logs& logs, const std::string& outcome, const std::filesystem::path& folder);

}  // namespace ppc::tools
