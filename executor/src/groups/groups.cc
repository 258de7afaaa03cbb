#include "groups/groups.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace ppc::runtime {
namespace {

class WatchedTransfer : public Transfer {
 public:
  WatchedTransfer(std::unique_ptr<Transfer> inner, std::span<const int> awaited, Watchdog& watchdog,
                  Timeline& timeline)
      : inner_(std::move(inner)), awaited_(awaited), watchdog_(watchdog), timeline_(timeline) {
    if (inner_) watchdog_.NoteTransfer(awaited_);
  }

  void Wait() override {
    if (!inner_) return;
    const Timeline::Span span(timeline_);
    watchdog_.Await(awaited_, [&] { inner_->Wait(); });
    inner_.reset();
  }

 private:
  std::unique_ptr<Transfer> inner_;
  std::span<const int> awaited_;
  Watchdog& watchdog_;
  Timeline& timeline_;
};

enum Axis : unsigned { kPipeline = 1, kData = 2, kContext = 4, kTensor = 8, kAllAxes = 15 };

// The ranks that differ from `rank` only along `axes`.
std::vector<int> RanksAlong(unsigned axes, const Sizes& sizes, int rank) {
  const Position own = sizes.PositionOf(rank);
  std::vector<int> ranks;
  for (int other = 0; other < sizes.world(); ++other) {
    const Position at = sizes.PositionOf(other);
    const unsigned differing =
        (at.pp_rank != own.pp_rank ? kPipeline : 0U) | (at.dp_rank != own.dp_rank ? kData : 0U) |
        (at.cp_rank != own.cp_rank ? kContext : 0U) | (at.tp_rank != own.tp_rank ? kTensor : 0U);
    if ((differing & ~axes) == 0) ranks.push_back(other);
  }
  return ranks;
}

std::vector<int> TieRanks(const VerifiedPlan& plan, const TieSpec& tie, int rank) {
  const Job& job = plan.job();
  std::set<int64_t> holders;
  for (const v1::Stage& stage : plan.plan().stages()) {
    if (job.Holds(tie, stage.first_layer(), stage.layer_count())) holders.insert(stage.rank());
  }
  const auto holds = [&](int other) {
    return holders.contains(job.sizes.PositionOf(other).pp_rank);
  };
  if (!holds(rank)) return {};
  std::vector<int> ranks = RanksAlong(kPipeline | kData | kContext, job.sizes, rank);
  std::erase_if(ranks, std::not_fn(holds));
  return ranks;
}

std::vector<int> MessagePeers(const v1::Plan& plan, int pp_rank) {
  std::set<int> peers;
  for (const v1::Program* program : {&plan.train(), &plan.eval()}) {
    if (program->ranks().empty()) continue;
    for (const v1::Op& op : program->ranks(pp_rank).ops()) {
      if (op.kind() == v1::Op::SEND || op.kind() == v1::Op::RECV) peers.insert(op.peer());
    }
  }
  return {peers.begin(), peers.end()};
}

bool UsesWorld(const Job& job) {
  return std::ranges::any_of(job.phases(), [&](Phase phase) { return job.NeedsEpilogue(phase); }) ||
         std::ranges::count(job.collectives, Group::kWorld, &CollectiveSpec::group) > 0;
}

}  // namespace

RankGroup::RankGroup(std::vector<int> ranks, int own_rank, Watchdog& watchdog, Timeline& timeline)
    : ranks_(std::move(ranks)),
      others_(ranks_),
      index_(std::ranges::find(ranks_, own_rank) - ranks_.begin()),
      watchdog_(watchdog),
      timeline_(timeline) {
  std::erase(others_, own_rank);
}

void RankGroup::Connect(Transport& transport, const std::string& name, std::vector<int> peers) {
  if (others_.empty()) return;
  watchdog_.Await(others_, [&] { inner_ = &transport.Connect({name, ranks_, std::move(peers)}); });
}

template <typename Issue>
std::unique_ptr<Transfer> RankGroup::Start(bool has_traffic, std::span<const int> awaited,
                                           const Issue& issue) {
  return std::make_unique<WatchedTransfer>(has_traffic ? watchdog_.Await(awaited, issue) : nullptr,
                                           awaited, watchdog_, timeline_);
}

// Layers call this class too, and Gloo would reduce the wrong elements of a strided tensor.
bool RankGroup::Moves(const at::Tensor& tensor) const {
  if (!tensor.is_contiguous()) {
    throw Error(Code::kBadInput, "a tensor for a collective or a message is not contiguous",
                "call contiguous() on it first");
  }
  return inner_ != nullptr && tensor.numel() > 0;
}

std::unique_ptr<Transfer> RankGroup::Post(bool send, std::span<const at::Tensor> tensors,
                                          int peer) {
  if (peer < 0 || peer >= size() || peer == index_) {
    throw Error(Code::kBadInput,
                fmt::format("{} is not another member of a group of {}", peer, size()));
  }
  std::vector<at::Tensor> moved;
  std::ranges::copy_if(tensors, std::back_inserter(moved),
                       [&](const at::Tensor& tensor) { return Moves(tensor); });
  return Start(!moved.empty(), {&ranks_[peer], 1},
               [&] { return send ? inner_->Send(moved, peer) : inner_->Receive(moved, peer); });
}

std::unique_ptr<Transfer> RankGroup::Send(std::span<const at::Tensor> tensors, int peer) {
  return Post(/*send=*/true, tensors, peer);
}

std::unique_ptr<Transfer> RankGroup::Receive(std::span<const at::Tensor> tensors, int peer) {
  return Post(/*send=*/false, tensors, peer);
}

std::unique_ptr<Transfer> RankGroup::AllReduce(const at::Tensor& tensor, Reduction reduction) {
  return Start(Moves(tensor), others_, [&] { return inner_->AllReduce(tensor, reduction); });
}

std::unique_ptr<Transfer> RankGroup::Broadcast(const at::Tensor& tensor, int root) {
  return Start(Moves(tensor), others_, [&] { return inner_->Broadcast(tensor, root); });
}

std::unique_ptr<Transfer> RankGroup::AllGather(const at::Tensor& whole, const at::Tensor& part) {
  if (inner_ == nullptr) whole.copy_(part);
  return Start(Moves(whole) && Moves(part), others_,
               [&] { return inner_->AllGather(whole, part); });
}

std::unique_ptr<Transfer> RankGroup::ReduceScatter(const at::Tensor& part,
                                                   const at::Tensor& whole) {
  if (inner_ == nullptr) part.copy_(whole);
  return Start(Moves(whole) && Moves(part), others_,
               [&] { return inner_->ReduceScatter(part, whole); });
}

Groups::Groups(const VerifiedPlan& plan, int rank, Watchdog& watchdog, Timeline& timeline)
    : rank_(rank), watchdog_(watchdog), timeline_(timeline) {
  const Job& job = plan.job();
  const auto along = [&](unsigned axes) { return RanksAlong(axes, job.sizes, rank); };
  peers_ = MessagePeers(plan.plan(), job.sizes.PositionOf(rank).pp_rank);
  pipeline_ = Add("pipeline", along(kPipeline));
  replica_ = Add("replica", along(kPipeline | kContext | kTensor));
  data_ = Add("data", along(kData));
  gradients_ = Add("gradients", along(kData | kContext));
  tensor_ = Add("tensor", along(kTensor));
  totals_ = Add("totals", along(kAllAxes), /*shared=*/false);
  if (UsesWorld(job)) world_ = Add("world", along(kAllAxes));
  for (size_t i = 0; i < job.ties.size(); ++i) {
    std::vector<int> ranks = TieRanks(plan, job.ties[i], rank);
    ties_.push_back(ranks.empty() ? nullptr : Add(fmt::format("tie{}", i), std::move(ranks)));
  }
}

RankGroup* Groups::Add(const std::string& kind, std::vector<int> ranks, bool shared) {
  for (const Entry& entry : entries_) {
    if (shared && entry.shared && entry.group->ranks() == ranks) return entry.group.get();
  }
  std::string name = fmt::format("{}-{}", kind, ranks.front());
  entries_.push_back({std::move(name), shared,
                      std::make_unique<RankGroup>(std::move(ranks), rank_, watchdog_, timeline_)});
  return entries_.back().group.get();
}

void Groups::Connect(Transport& transport) {
  for (const Entry& entry : entries_) {
    entry.group->Connect(transport, entry.name,
                         entry.group.get() == pipeline_ ? peers_ : std::vector<int>());
  }
}

RankGroup& Groups::of(Group group) const {
  switch (group) {
    case Group::kData:
      return *data_;
    case Group::kTensor:
      return *tensor_;
    case Group::kPipeline:
      return *pipeline_;
    case Group::kWorld:
      break;
  }
  return *world_;
}

}  // namespace ppc::runtime
