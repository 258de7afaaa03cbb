#include "dry_run/hub.h"

#include <fmt/format.h>

#include <algorithm>

#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"
#include "ppc/verifier/trace_wording.h"

namespace ppc::tools {
namespace {

using std::chrono::seconds;

// The least that a job can take: PyTorch once, and what each rank does not share.
constexpr int64_t kSharedBytes = int64_t{600} << 20;
constexpr int64_t kRankBytes = int64_t{25} << 20;
constexpr seconds kIdleForThreads(3);
constexpr seconds kIdleForStrangers(10);
constexpr int kMostExtensions = 2;

Diagnostic ReadVerdict(const std::string& op, const Header& message, std::optional<int> rank) {
  const std::optional<Code> code = ParseCode(op == "refuse" ? TextOr(message, "code") : op);
  if (!code) ThrowMalformed("a refusal has no known code");
  Diagnostic verdict{.code = *code, .message = message.at("message")};
  const CallStack frames = ReadFrames(message);
  verdict.At(LocateStack(frames, rank ? fmt::format("rank {}", *rank) : ""))
      .Note(DescribeCallers(rank.value_or(0), frames));
  return verdict.Help(TextOr(message, "help"));
}

}  // namespace

Hub::Hub(const std::filesystem::path& socket, Rules rules, Facts& facts)
    : rules_(std::move(rules)), facts_(facts), server_(socket, *this) {}

void Hub::OnFrame(ClientId client, const Header& header, std::string_view payload) {
  try {
    Dispatch(client, header, payload);
  } catch (const Header::exception&) {
    ThrowMalformed(Quoted(header.dump()) + " lacks a field, or has one of the wrong type");
  }
}

void Hub::Dispatch(ClientId client, const Header& message, std::string_view payload) {
  const auto& op = message.at("op").get_ref<const std::string&>();
  if (op == "hello") return Greet(client, message);
  const auto caller = callers_.find(client);
  if (caller == callers_.end()) ThrowMalformed(Quoted(op) + " comes before `hello`");
  const ProcessId id = caller->second.process;
  if (op == "meet" || op == "send" || op == "recv") return AddPost(id, op, message, payload);
  if (op == "wait" || op == "poll" || op == "store" || op == "pause" || op == "join" ||
      op == "launch") {
    caller->second.ask = {.waiter = {id}, .threads = message.value("threads", 1)};
    processes_[id].asking.insert(client);
    if (!facts_.stop) ServeAsk(client, op, message, payload);
    if (dismissed_) Answer(client, MakeFrame({{"stop", true}}));
    return;
  }
  if (op == "task_end") return EndTask(message);
  if (op == "refuse" || op == "undecided")
    return Refuse(ReadVerdict(op, message, facts_.processes[id].rank));
  if (op == "step" && by_pid_.contains(processes_[id].pid)) members_.insert(id);
  if (!facts_.Note(id, op, message)) ThrowMalformed("there is no message " + Quoted(op));
}

void Hub::ServeAsk(ClientId client, const std::string& op, const Header& message,
                   std::string_view payload) {
  Waiter& waiter = callers_.at(client).ask.waiter;
  const ProcessId id = waiter.process;
  if (op == "wait") {
    Wait(client, message);
  } else if (op == "poll") {
    const auto post = processes_[id].posts.find(message.at("id"));
    const bool done = post == processes_[id].posts.end() || post->second->reply;
    Answer(client, MakeFrame({{"done", done}}));
  } else if (op == "store") {
    waiter.key = TextOr(message, "key");
    waiter.frames = ReadFrames(message);
    for (auto& [to, reply] : stores_[TextOr(message, "scope")].Serve(client, message, payload))
      Answer(to, std::move(reply));
  } else if (op == "pause") {
    waiter.paused = true;
    facts_.processes[id].forwards = message.at("forwards");
    members_.insert(id);
  } else {
    op == "join" ? Join(id, message) : Launch(message);
    if (!facts_.stop) Answer(client, MakeFrame(Header::object()));
  }
}

void Hub::Answer(ClientId client, Frame reply) {
  const auto caller = callers_.find(client);
  if (caller == callers_.end()) return;
  Process& process = processes_[caller->second.process];
  process.asking.erase(client);
  if (caller->second.ask.post) process.posts.erase(*caller->second.ask.post);
  server_.Send(client, std::move(reply));
}

void Hub::Greet(ClientId client, const Header& message) {
  const auto [known, is_new] = by_pid_.try_emplace(message.at("process"), processes_.size());
  if (is_new) {
    processes_.push_back({known->first});
    facts_.processes.emplace_back();
  }
  callers_[client] = {known->second, message.at("main")};
}

void Hub::OnClose(ClientId client) {
  const auto caller = callers_.extract(client);
  if (caller.empty()) return;
  const ProcessId id = caller.mapped().process;
  processes_[id].asking.erase(client);
  if (!caller.mapped().main) return;
  by_pid_.erase(processes_[id].pid);
  members_.erase(id);
  processes_[id].posts = {};
  if (facts_.processes[id].rank && !facts_.stop) facts_.departed.push_back(id);
}

void Hub::Admit(int64_t ranks) {
  if (ranks < 1) ThrowMalformed("a job has no ranks");
  Diagnostic refusal{.code = Code::kBadInput, .witness = {{"ranks", ranks}}};
  const std::string fewer = "run fewer data-parallel replicas";
  if (ranks > limits::kDryRunRanks) {
    refusal.message = fmt::format("the job has {}, and a dry run takes at most {}",
                                  Count(ranks, "rank"), Grouped(limits::kDryRunRanks));
    Refuse(refusal.Help(fewer));
  } else if (const int64_t least = kSharedBytes + ranks * kRankBytes;
             least > rules_.available_memory) {
    refusal.message =
        fmt::format("a dry run of {} needs at least {} of memory, and this machine has {} free",
                    Count(ranks, "rank"), ByteSize(least), ByteSize(rules_.available_memory));
    Refuse(refusal.Help("use a machine with more memory, or " + fewer));
  }
}

void Hub::Launch(const Header& message) {
  Admit(message.at("tasks"));
  jobs_[message.at("job")].tasks = message.at("tasks");
  facts_.nodes = std::max(facts_.nodes, message.at("nodes").get<int>());
}

void Hub::EndTask(const Header& message) {
  const std::pair<std::string, int> task(message.at("job"), message.at("task"));
  const int status = message.at("status");
  Job& job = jobs_[task.first];
  job.ended.insert(task.second);
  const bool joined = job.joined.contains(task.second);
  const auto was_it = [&](ProcessId id) { return facts_.processes[id].task == task; };
  if (status != 0 && (!facts_.stop || std::ranges::any_of(facts_.departed, was_it)))
    facts_.failed_tasks.push_back({task, status, joined});
}

void Hub::Join(ProcessId id, const Header& message) {
  Admit(message.at("size"));
  if (facts_.stop) return;
  const int rank = message.at("rank");
  const int size = message.at("size");
  if (rank < 0 || rank >= size) ThrowMalformed("a rank is outside its world");
  ProcessFacts& own = facts_.processes[id];
  const int run = ++logs_[{rank, size}];
  own.rank = rank;
  own.log =
      fmt::format("rank-{}-of-{}{}.jsonl", rank, size, run > 1 ? fmt::format(".run-{}", run) : "");

  const auto job = jobs_.find(TextOr(message, "job"));
  const std::optional<int> task = NumberOr(message, "task");
  const bool is_task = task && job != jobs_.end();
  if (is_task) {
    own.task = {job->first, *task};
    job->second.joined.insert(*task);
  }
  std::deque<World>& worlds = worlds_[{message.at("world"), size}];
  const auto open =
      std::ranges::find_if(worlds, [&](auto& it) { return !it.ranks.contains(rank); });
  World& world = open != worlds.end() ? *open : worlds.emplace_back(World{size});
  // A task that has joined before may come again, so the launcher's count says nothing then.
  const bool counts = is_task && processes_[id].world == nullptr &&
                      (world.ranks.empty() || world.job == &job->second);
  world.job = counts ? &job->second : nullptr;
  world.ranks.insert(rank);
  world.nodes.insert(NumberOr(message, "node").value_or(0));
  processes_[id].world = &world;
  members_.insert(id);
  facts_.ranks = std::max(facts_.ranks, size);
  facts_.nodes = std::max<int>(facts_.nodes, world.nodes.size());
  facts_.joined = std::max<int>(facts_.joined, world.ranks.size());
}

void Hub::AddPost(ProcessId id, const std::string& op, const Header& message,
                  std::string_view payload) {
  if (facts_.stop) return;
  Process& process = processes_[id];
  if (process.world == nullptr) ThrowMalformed(Quoted(op) + " comes before `join`");
  Meetings& meetings = process.world->meetings;
  Post post{*facts_.processes[id].rank, message.at("signature"), std::string(payload)};
  Meetings::Posted posted;
  if (op == "meet") {
    const int index = message.at("index");
    const int members = message.at("members");
    if (index < 0 || index >= members || members > process.world->size)
      ThrowMalformed("a member is outside its group");
    posted = meetings.Meet(message.at("key"), index, members, std::move(post));
  } else if (op == "send") {
    posted = meetings.Send(message.at("channel"), message.at("from"), std::move(post));
  } else {
    posted = meetings.Receive(message.at("channel"), message.at("from"), std::move(post));
  }
  ++facts_.calls;
  process.posts[message.at("id")] = std::move(posted.result);
  for (const std::shared_ptr<Result>& result : posted.completed) {
    for (const ClientId client : std::exchange(result->waiting, {})) Answer(client, result->reply);
  }
  if (!posted.mismatch) return;
  if (!facts_.mismatch) facts_.mismatch = std::move(posted.mismatch);
  // A larger meeting just never ends, so the report does not depend on which members came first.
  if (message.value("members", 2) == 2) Halt(Stop::kMismatch);
}

void Hub::Wait(ClientId client, const Header& message) {
  Caller& caller = callers_.at(client);
  const Process& process = processes_[caller.process];
  if (!by_pid_.contains(process.pid)) return;  // the last words of one of its threads
  const auto post = process.posts.find(message.at("id"));
  if (post == process.posts.end()) ThrowMalformed("a `wait` is for no post");
  caller.ask.post = post->first;
  caller.ask.collective = post->second->collective;
  if (post->second->reply) return Answer(client, post->second->reply);
  post->second->waiting.push_back(client);
}

std::vector<const Hub::Ask*> Hub::Asks() const {
  std::vector<const Ask*> asks;
  for (const auto& [pid, id] : by_pid_) {
    for (const ClientId client : processes_[id].asking) asks.push_back(&callers_.at(client).ask);
  }
  return asks;
}

int Hub::TasksToCome() const {
  int count = 0;
  for (const auto& [name, job] : jobs_) {
    for (int task = 0; task < job.tasks; ++task)
      count += job.joined.contains(task) || job.ended.contains(task) ? 0 : 1;
  }
  return count;
}

std::optional<seconds> Hub::Standstill() const {
  if (std::ranges::any_of(members_, [&](ProcessId id) { return processes_[id].asking.empty(); }))
    return std::nullopt;
  const std::vector<const Ask*> asks = Asks();
  if (asks.empty()) return std::nullopt;
  const int to_come = TasksToCome();
  seconds idle(0);
  for (const Ask* ask : asks) {
    if (ask->threads > 1) idle = std::max(idle, kIdleForThreads);
    const World* world = processes_[ask->waiter.process].world;
    if (world == nullptr) {
      if (!ask->waiter.paused || to_come > std::ssize(asks)) idle = kIdleForStrangers;
    } else if (std::ssize(world->ranks) < world->size) {
      // A task that waits in a store before it joins is not on its way.
      const bool all_ranks = std::ranges::all_of(
          asks, [&](const Ask* each) { return processes_[each->waiter.process].world != nullptr; });
      if (world->job != nullptr && to_come > 0 && all_ranks) return std::nullopt;
      if (world->job == nullptr) idle = kIdleForStrangers;
    }
  }
  return idle;
}

void Hub::AnswerPaused(const char* word) {
  const Frame reply = MakeFrame({{word, true}});
  for (const auto& [client, caller] : callers_) {
    if (caller.ask.waiter.paused && processes_[caller.process].asking.contains(client))
      Answer(client, reply);
  }
}

void Hub::Resolve() {
  const std::vector<const Ask*> asks = Asks();
  if (std::ranges::none_of(asks, [](const Ask* ask) { return ask->waiter.paused; }))
    return Halt(ended_paused_ ? Stop::kSteps : Stop::kStuck);
  const bool in_collective = std::ranges::any_of(asks, &Ask::collective);
  const bool behind = std::ranges::any_of(
      members_, [&](ProcessId id) { return facts_.processes[id].steps_done < rules_.steps; });
  const bool newly_held = std::ranges::any_of(asks, [&](const Ask* ask) {
    const int rank = facts_.processes[ask->waiter.process].rank.value_or(-1);
    return !ask->waiter.paused && rules_.first_paused.contains(rank);
  });
  if (!rules_.second_pass && (behind || in_collective) && extensions_++ < kMostExtensions) {
    facts_.went_past_steps = true;
    AnswerPaused("go");
  } else if (newly_held || (rules_.second_pass && in_collective && !rules_.first_went_past_steps)) {
    ended_paused_ = true;  // The verifier then sees which call they lack.
    AnswerPaused("end");
  } else {
    Halt(Stop::kSteps);
  }
}

void Hub::Halt(Stop why) {
  if (facts_.stop) return;
  facts_.stop = why;
  for (const Ask* ask : Asks()) facts_.waiters.push_back(ask->waiter);
  for (const ProcessId id : members_) {
    if (processes_[id].asking.empty()) facts_.busy.push_back(id);
  }
  const auto rank = [&](ProcessId id) { return facts_.processes[id].rank.value_or(INT32_MAX); };
  std::ranges::sort(facts_.waiters, {}, [&](const Waiter& each) { return rank(each.process); });
  std::ranges::sort(facts_.busy, {}, rank);
}

void Hub::Refuse(Diagnostic refusal) {
  if (!facts_.stop) facts_.refusal = std::move(refusal);
  Halt(Stop::kRefused);
}

void Hub::Dismiss() {
  dismissed_ = true;
  const Frame reply = MakeFrame({{"stop", true}});
  for (const auto& [client, caller] : callers_) {
    if (processes_[caller.process].asking.contains(client)) Answer(client, reply);
  }
}

bool Hub::Settled() const {
  return members_.empty() && std::ranges::all_of(facts_.departed, [&](ProcessId id) {
           const auto& task = facts_.processes[id].task;
           return !task || jobs_.at(task->first).ended.contains(task->second);
         });
}

}  // namespace ppc::tools
