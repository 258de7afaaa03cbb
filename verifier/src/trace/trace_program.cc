#include "trace/trace_program.h"

#include <fmt/format.h>

#include <algorithm>

#include "ppc/verifier/trace_wording.h"
#include "trace/trace_rules.h"

namespace ppc {
namespace {

// The posts of one kind that a rank makes on a communicator, to one peer.
struct Queue {
  uint32_t communicator;
  Item::Kind kind;
  uint32_t rank;
  uint32_t peer;
  auto operator<=>(const Queue&) const = default;
};

// Only a backend that is known to use no streams gets the laxer rules. A log may have another
// name, such as "undefined" for one that PyTorch chose by itself.
bool RunsOnHost(const TracedGroup& group) {
  return group.backend == "gloo" || group.backend == "mpi" || group.backend == "cpu:gloo" ||
         group.backend == "cpu:gloo,cuda:gloo";
}

}  // namespace

TraceProgram::TraceProgram(const TracedRun& run, Semantics semantics, bool dry)
    : run_(run),
      semantics_(semantics),
      ran_on_nccl_(std::ranges::any_of(run.groups, &TracedGroup::uses_nccl)),
      supposed_(run.ranks.size()) {
  std::vector<std::vector<Item>> lists;
  for (const RankLog& log : run.ranks) {
    std::vector<Item>& list = lists.emplace_back();
    for (uint32_t index = 0; index < log.events.size(); ++index) list.push_back(Lower(log, index));
  }
  Suppose(lists);
  for (const std::vector<Item>& list : lists) {
    const auto begin = static_cast<ItemId>(program_.items.size());
    for (Item item : list) {
      if (item.kind == Item::Kind::kWait) item.target += begin;
      program_.Add(item);
    }
    program_.EndRank();
  }
  program_.only_nccl = dry && ran_on_nccl_;
  program_.describe = [this](int rank, const Item& item) { return Describe(rank, item); };
  program_.locate = [this](int rank, const Item& item) { return Locate(rank, item); };
  program_.misfit = [this](std::span<const ItemId> meeting) { return FindMisfit(*this, meeting); };
  matching_ = Match(program_, Pairing::kInOrder);
  call_of_.assign(program_.items.size(), kNoItem);
  for (uint32_t call = 0; call < matching_.collectives.size(); ++call) {
    for (const ItemId id : matching_.collectives[call]) call_of_[id] = call;
  }
  SeparateStreams();
}

bool TraceProgram::RanOnNccl(int group) const {
  return ran_on_nccl_ && !RunsOnHost(run_.groups[group]);
}

bool TraceProgram::FollowsNccl(int group) const {
  return semantics_ != Semantics::kPosted && (!ran_on_nccl_ || RanOnNccl(group));
}

std::vector<Mapping> TraceProgram::Mappings() const {
  if (semantics_ != Semantics::kStreams) return {Mapping::kEager};
  if (!ran_on_nccl_) return {Mapping::kEager, Mapping::kLazy};
  return {std::ranges::any_of(run_.groups, &TracedGroup::eager) ? Mapping::kEager : Mapping::kLazy};
}

// On Gloo each tag is a channel of its own.
uint32_t TraceProgram::Communicator(const TracedCall& call) {
  const auto [entry, is_new] = communicators_.try_emplace(
      {call.group, FollowsNccl(call.group) ? 0 : call.tag}, program_.communicators.size());
  if (is_new) program_.communicators.push_back(run_.groups[call.group].ranks);
  return entry->second;
}

uint32_t TraceProgram::Signature(const TracedCall& call) {
  const std::string op = call.is_recv() ? "send" : call.op;
  return signatures_.try_emplace({op, call.root, call.reduce, call.tag}, signatures_.size())
      .first->second;
}

Item TraceProgram::Lower(const RankLog& log, uint32_t index) {
  const TraceEvent& event = log.events[index];
  Item item{.source = index};
  if (event.kind == TraceEvent::Kind::kIgnored) return item;
  if (event.kind == TraceEvent::Kind::kWait)
    return {.kind = Item::Kind::kWait, .target = event.post, .source = index};
  const TracedCall& call = run_.calls[event.call];
  const bool is_message = call.is_send() || call.is_recv();
  if (is_message && call.peer == TracedCall::kNobody) return item;
  item.kind = !is_message      ? Item::Kind::kCollective
              : call.is_send() ? Item::Kind::kSend
                               : Item::Kind::kRecv;
  item.communicator = Communicator(call);
  item.signature = Signature(call);
  item.target = is_message ? call.peer : 0;
  item.batched = event.batch != TraceEvent::kNone && FollowsNccl(call.group);
  if (item.batched && index > 0 && log.events[index - 1].batch == event.batch) {
    const TraceEvent& previous = log.events[index - 1];
    const TracedCall& other = run_.calls[previous.call];
    item.joins_previous = previous.kind == TraceEvent::Kind::kPost &&
                          (!is_message || other.peer != TracedCall::kNobody);
  }
  return item;
}

void TraceProgram::Suppose(std::vector<std::vector<Item>>& lists) {
  std::map<Queue, std::vector<uint32_t>> queues;  // the call of each post
  for (uint32_t rank = 0; rank < lists.size(); ++rank) {
    for (const Item& item : lists[rank]) {
      if (!item.is_post()) continue;
      queues[{item.communicator, item.kind, rank, item.target}].push_back(
          run_.ranks[rank].events[item.source].call);
    }
  }
  const auto fill = [&](const Queue& queue, const std::vector<uint32_t>& partners) {
    if (run_.ranks[queue.rank].complete()) return;
    for (std::vector<uint32_t>& own = queues[queue]; own.size() < partners.size();) {
      own.push_back(partners[own.size()]);
      supposed_[queue.rank].push_back(own.back());
      std::vector<Item>& list = lists[queue.rank];
      list.push_back({.kind = queue.kind,
                      .communicator = queue.communicator,
                      .target = queue.peer,
                      .signature = kAnySignature,
                      .source = static_cast<uint32_t>(list.size())});
    }
  };
  std::map<uint32_t, const std::vector<uint32_t>*> longest;  // of each communicator's collectives
  for (const auto& [queue, calls] : queues) {
    if (queue.kind == Item::Kind::kCollective) {
      const auto*& most = longest[queue.communicator];
      if (most == nullptr || most->size() < calls.size()) most = &calls;
    } else {
      const auto other = queue.kind == Item::Kind::kSend ? Item::Kind::kRecv : Item::Kind::kSend;
      fill({queue.communicator, other, queue.peer, queue.rank}, calls);
    }
  }
  for (const auto& [communicator, calls] : longest) {
    for (const int rank : program_.communicators[communicator])
      fill({communicator, Item::Kind::kCollective, static_cast<uint32_t>(rank), 0}, *calls);
  }
}

// Once matched, a post's communicator only says which stream it queues on. Gloo has no streams,
// and nothing is known of the order of supposed posts, so each of those gets one to itself.
void TraceProgram::SeparateStreams() {
  auto unused = static_cast<uint32_t>(program_.communicators.size());
  for (ItemId id = 0; id < program_.items.size(); ++id) {
    if (!program_.items[id].is_post()) continue;
    if (IsSupposed(id) || (ran_on_nccl_ && !RanOnNccl(CallOf(id).group)))
      program_.items[id].communicator = unused++;
  }
}

bool TraceProgram::IsSupposed(ItemId id) const {
  return program_.items[id].source >= run_.ranks[program_.RankOf(id)].events.size();
}

const TraceEvent& TraceProgram::EventOf(ItemId id) const {
  return run_.ranks[program_.RankOf(id)].events[program_.items[id].source];
}

std::span<const ItemId> TraceProgram::Meeting(ItemId id) const {
  if (call_of_[id] != kNoItem) return matching_.collectives[call_of_[id]];
  return {&matching_.partner[id], matching_.partner[id] == kNoItem ? 0U : 1U};
}

std::string TraceProgram::Describe(int rank, const Item& item) const {
  const RankLog& log = run_.ranks[rank];
  if (item.source >= log.events.size()) {
    const TracedCall& other = run_.calls[supposed_[rank][item.source - log.events.size()]];
    return fmt::format("the matching {}, which it never got to", other.is_send()   ? "recv"
                                                                 : other.is_recv() ? "send"
                                                                                   : other.op);
  }
  const TraceEvent& event = log.events[item.source];
  const CallStack& stack = log.stacks[event.stack];
  return DescribeCall(run_, run_.calls[event.call]) +
         (stack.empty() ? "" : fmt::format(" ({})", BriefLocation(stack)));
}

Location TraceProgram::Locate(int rank, const Item& item) const {
  const RankLog& log = run_.ranks[rank];
  if (item.source >= log.events.size()) return {.file = log.file};
  const TraceEvent& event = log.events[item.source];
  return LocateStack(log, log.stacks[event.stack],
                     fmt::format("{} on rank {}{}", run_.calls[event.call].op, rank,
                                 InStep(log, event.steps_done)));
}

void TraceProgram::PointAt(ItemId id, Diagnostic& diagnostic) const {
  const int rank = program_.RankOf(id);
  diagnostic.At(program_.Locate(id))
      .Note(DescribeCallers(rank, run_.ranks[rank].stacks[EventOf(id).stack]));
  if (const std::string& error = CallOf(id).handling; !error.empty()) {
    diagnostic.Note(fmt::format("rank {} made this call while it was handling {}", rank, error));
  }
}

}  // namespace ppc
