#include "dry_run/pass.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "dry_run/sandbox.h"
#include "dry_run/verdict.h"
#include "ppc/schemas/file_io.h"
#include "ppc/schemas/text.h"
#include "ppc/verifier/verify_trace.h"

namespace ppc::tools {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr int kTickMilliseconds = 20;
constexpr int64_t kMemoryReserve = int64_t{256} << 20;
constexpr double kSecondsAfterRaise = 10;  // for the others to reach a fault that explains it

volatile std::sig_atomic_t interrupted = 0;

// A shell script may be a batch script, which ppc-start gives Slurm's variables. Other commands
// start directly, so that the sandbox can say why one cannot.
std::vector<std::string> WithBatchStart(std::vector<std::string> command) {
  const fs::path program = command.front();
  const bool is_shell = program == "bash" || program == "sh" || program == "zsh" ||
                        program == "env" || program == "/bin/bash" || program == "/bin/sh";
  const bool is_script = program.extension() == ".sh" || program.extension() == ".sbatch" ||
                         program.extension() == ".slurm";
  if (is_shell || (is_script && program.has_parent_path() && access(program.c_str(), X_OK) == 0))
    command.insert(command.begin(), "/.ppc/bin/ppc-start");
  return command;
}

// Says when it is time again.
class Every {
 public:
  explicit Every(double seconds) : period_(seconds), next_(seconds) {}
  bool Due(double now) {
    if (now < next_) return false;
    next_ = now + period_;
    return true;
  }

 private:
  double period_;
  double next_;
};

class Progress {
 public:
  explicit Progress(const Hub::Rules& rules)
      : second_pass_(rules.second_pass), hinted_(rules.steps > 0 || second_pass_) {}

  void Show(const Facts& facts, double now) {
    if (now < next_) return;
    next_ = now + (isatty(STDERR_FILENO) != 0 ? 5 : std::clamp(now / 2, 5.0, 300.0));
    std::string line = facts.ranks == 0 ? "no rank has joined"
                       : facts.joined < facts.ranks
                           ? fmt::format("{} of {} ranks have joined", facts.joined, facts.ranks)
                           : Count(facts.ranks, "rank");
    if (facts.ranks > 0 || facts.steps_done > 0) {
      line += fmt::format(", step {}, {}", Grouped(facts.steps_done + int64_t{1}),
                          Count(facts.calls, "call"));
    }
    line =
        fmt::format("ppc dry-run: {}{}, {:.0f} s", second_pass_ ? "second pass: " : "", line, now);
    if (facts.steps_done > 0 && !std::exchange(hinted_, true))
      line += "; --steps N or Ctrl-C ends it early";
    std::fputs((line + "\n").c_str(), stderr);
  }

 private:
  bool second_pass_;
  bool hinted_;
  double next_ = 5;
};

// Runs the hub until there is a reason to stop.
class Watch {
 public:
  Watch(const Pass::Request& request, Hub& hub, Sandbox& sandbox, Logs& logs, Facts& facts,
        int64_t memory_before)
      : request_(request),
        hub_(hub),
        sandbox_(sandbox),
        logs_(logs),
        facts_(facts),
        memory_before_(memory_before),
        progress_(request.rules) {}

  double Now() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  void UntilStop() {
    for (Every tick(kTickMilliseconds / 1e3), slow_tick(0.2), log_tick(1); !facts_.stop;) {
      if (hub_.Serve(kTickMilliseconds)) {
        idle_.reset();
      } else {
        CheckStandstill();
      }
      const double now = Now();
      if (!tick.Due(now)) continue;
      CheckEnd(now);
      if (facts_.stop || !slow_tick.Due(now)) continue;
      CheckMemory();
      if (log_tick.Due(now) && logs_.NearlyFull()) hub_.Halt(Stop::kLogsFull);
      if (!facts_.stop) CheckLogs(now);
      if (!facts_.stop) progress_.Show(facts_, now);
    }
  }

  // Gives the ranks a moment to tell their last memory.
  void Dismiss() {
    // A rank that is busy must still be there for SIGTERM, which makes it say where it is.
    if (facts_.stop == Stop::kTimedOut || facts_.stop == Stop::kInterrupted) {
      if (!facts_.busy.empty()) return;
    }
    hub_.Dismiss();
    if (facts_.stop == Stop::kRefused || facts_.stop == Stop::kEnded) return;
    const double patience = facts_.busy.empty() ? 10 : 1;
    for (double last_word = Now(); !hub_.Settled() && Now() < last_word + patience;) {
      if (hub_.Serve(kTickMilliseconds) && facts_.busy.empty()) last_word = Now();
      if (sandbox_.Status()) return;
    }
  }

  void Drain() {
    for (const double deadline = Now() + 2; hub_.Serve(0) && Now() < deadline;) {
    }
  }

 private:
  struct Idle {
    double since;
    double cpu_seconds;
    double checked;
  };

  void CheckStandstill() {
    const std::optional<std::chrono::seconds> needed = hub_.Standstill();
    if (!needed) return;
    if (needed->count() > 0) {
      const double now = Now();
      if (idle_ && now < idle_->checked + 0.5) return;
      const double cpu = sandbox_.CpuSeconds();
      // A launcher or a monitor that wakes now and then does no work.
      if (!idle_ || std::abs(cpu - idle_->cpu_seconds) > 0.05 + 0.02 * (now - idle_->since))
        idle_ = {now, cpu, now};
      idle_->checked = now;
      if (now - idle_->since < needed->count()) return;
    }
    idle_.reset();
    hub_.Resolve();
  }

  void CheckEnd(double now) {
    if (interrupted != 0) hub_.Halt(Stop::kInterrupted);
    if (const std::optional<int> status = sandbox_.Status(); status && !facts_.stop) {
      Drain();
      facts_.status = status;
      hub_.Halt(Stop::kEnded);
    }
    if (request_.most_seconds > 0 && now > request_.most_seconds) hub_.Halt(Stop::kTimedOut);
    for (const Raised& each : facts_.raised) {
      if (!raised_at_ && facts_.processes[each.process].rank) raised_at_ = now;
    }
    if (raised_at_ && now > *raised_at_ + kSecondsAfterRaise) hub_.Halt(Stop::kFault);
  }

  void CheckMemory() {
    const int64_t available = AvailableMemory();
    // A job can take much between two looks.
    if (available >= std::max(kMemoryReserve, memory_before_ / 32)) return;
    const std::string who = facts_.ranks == 0
                                ? "the job"
                                : fmt::format("with {} of its {} started, the job", facts_.joined,
                                              Count(facts_.ranks, "rank"));
    hub_.Refuse(
        {.code = Code::kBadInput,
         .message = fmt::format(
             "this machine is about to run out of memory: {} has taken {}, and {} is left", who,
             ByteSize(std::max<int64_t>(memory_before_ - available, 0)), ByteSize(available)),
         .help = "use a machine with more memory, or run fewer data-parallel replicas or "
                 "data loader workers. Host tensors and data sets take real memory"});
  }

  // A fault that only NCCL's rules show holds up no rank here, and a job may have a million steps.
  void CheckLogs(double now) {
    if (facts_.steps_done < next_check_step_ && now < next_check_time_) return;
    // Two steps show most faults, so they are worth any price.
    const bool is_first =
        next_check_step_ == kFirstCheckStep && facts_.steps_done >= kFirstCheckStep;
    if (facts_.steps_done >= next_check_step_) next_check_step_ = facts_.steps_done * int64_t{4};
    next_check_time_ = std::max(kFirstCheckSeconds, 2 * now);
    const int64_t bytes = logs_.Bytes();
    const bool affordable = checking_seconds_ + bytes * seconds_per_byte_ < 0.5 + now / 10;
    if (bytes == 0 || !(is_first || affordable)) return;
    if (bytes > AvailableMemory() / 4) return;
    try {
      const Findings findings = VerifyTrace(*logs_.Read());
      if (std::ranges::any_of(findings.diagnostics.all(), IsDisagreement)) hub_.Halt(Stop::kFault);
    } catch (const Error&) {
      return;  // A rank has only just made its log.
    }
    checking_seconds_ += Now() - now;
    seconds_per_byte_ = (Now() - now) / bytes;
  }

  static constexpr int kFirstCheckStep = 2;
  static constexpr double kFirstCheckSeconds = 5;

  const Pass::Request& request_;
  Hub& hub_;
  Sandbox& sandbox_;
  Logs& logs_;
  Facts& facts_;
  int64_t memory_before_;
  Progress progress_;
  Clock::time_point start_ = Clock::now();
  std::optional<Idle> idle_;
  std::optional<double> raised_at_;
  int64_t next_check_step_ = kFirstCheckStep;
  double next_check_time_ = kFirstCheckSeconds;
  double checking_seconds_ = 0;
  double seconds_per_byte_ = 0;
};

}  // namespace

void CatchInterrupts() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;  // as under nohup
    action.sa_handler = [](int) { interrupted = 1; };
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

Pass::Scratch::Scratch() {
  const char* const chosen = std::getenv("TMPDIR");
  const fs::path parent = fs::absolute(chosen != nullptr && *chosen != '\0' ? chosen : "/tmp");
  std::string name = parent / "ppc-dry-run-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw Error(Code::kBadInput,
                fmt::format("cannot make a folder in `{}`: {}", parent.string(), strerror(errno)),
                "set TMPDIR to a writable folder");
  }
  folder = name;
}

Pass::Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(folder, ignored);
}

Pass::Pass(const Request& request) : logs_(scratch_.folder / "trace") {
  FurnishScratch(scratch_.folder);
  WriteFile(scratch_.folder / "settings.json", Dump(request.settings));
  Hub::Rules rules = request.rules;
  rules.available_memory = AvailableMemory();
  Hub hub(scratch_.folder / "hub", rules, facts_);
  Sandbox sandbox(WithBatchStart(request.command), scratch_.folder, rules.second_pass);
  Watch watch(request, hub, sandbox, logs_, facts_, rules.available_memory);
  watch.UntilStop();
  seconds_ = watch.Now();
  logs_.MarkEnd();
  watch.Dismiss();
  sandbox.End();
  watch.Drain();
  logs_.CutAtMark();
}

}  // namespace ppc::tools
