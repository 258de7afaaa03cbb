// One run of the user's command, in the sandbox and under the hub.
#pragma once

#include "common/report.h"
#include "dry_run/hub.h"
#include "dry_run/logs.h"

namespace ppc::tools {

// From now on SIGINT, SIGTERM and SIGHUP stop a pass, and not this process.
void CatchInterrupts();

class Pass {
 public:
  struct Request {
    std::vector<std::string> command;
    Json settings;  // for the job's Python
    Hub::Rules rules;
    double most_seconds = 0;  // 0: no limit
  };

  explicit Pass(const Request& request);  // Runs it.

  const Facts& facts() const { return facts_; }
  const Logs& logs() const { return logs_; }
  double seconds() const { return seconds_; }

 private:
  struct Scratch {
    Scratch();
    ~Scratch();
    Scratch(const Scratch&) = delete;
    Scratch& operator=(const Scratch&) = delete;
    std::filesystem::path folder;
  };

  Scratch scratch_;
  Logs logs_;
  Facts facts_;
  double seconds_ = 0;
};

}  // namespace ppc::tools
