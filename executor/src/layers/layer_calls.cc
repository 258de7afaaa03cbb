#include "layers/layer_calls.h"

#include <fmt/format.h>

#include <algorithm>

#include "layers/tensor_check.h"
#include "ppc/schemas/arithmetic.h"
#include "ppc/schemas/text.h"

namespace ppc::runtime {
namespace {

constexpr const char* kRemedy =
    "make the same calls for every microbatch, whatever its data; after a change to the layer or "
    "to what it trains, capture or declare its collectives again";

std::string Describe(const ListedCall& call) {
  const CollectiveSpec& spec = *call.spec;
  const std::string type =
      spec.tensor
          ? fmt::format(" of {}{} {}", spec.kind == CollectiveKind::kAllToAll ? "up to " : "",
                        Grouped(call.elements), DtypeName(spec.tensor->dtype))
          : "";
  return fmt::format("{}{} over the {} group, in layer {}", spec.Title(), type,
                     GroupName(spec.group), Quoted(call.layer->name));
}

class Ended : public Transfer {
 public:
  void Wait() override {}
};

}  // namespace

class LayerCalls::CheckedGroup : public Communicator {
 public:
  CheckedGroup(LayerCalls& owner, Group group, Communicator& inner)
      : owner_(owner), group_(group), inner_(inner) {}

  int rank() const override { return inner_.rank(); }
  int size() const override { return inner_.size(); }

  std::unique_ptr<Transfer> Send(std::span<const at::Tensor>, int) override { RefuseMessage(); }
  std::unique_ptr<Transfer> Receive(std::span<const at::Tensor>, int) override { RefuseMessage(); }

  // A filler adds nothing to a sum over replicas, and so gets no gradient from it either.
  std::unique_ptr<Transfer> AllReduce(const at::Tensor& tensor, Reduction reduction) override {
    owner_.Check({group_, CollectiveKind::kAllReduce, &tensor});
    const std::optional<RunningPass>& pass = owner_.pass_;
    if (!pass || !pass->filler || reduction != Reduction::kSum ||
        owner_.job_.sizes.ReplicasAlong(AxesOf(group_)) == 1) {
      return inner_.AllReduce(tensor, reduction);
    }
    const at::Tensor values = tensor.variable_data();
    inner_.AllReduce(values.zero_(), reduction)->Wait();
    if (pass->pass != Pass::kForward) values.zero_();
    return std::make_unique<Ended>();
  }
  std::unique_ptr<Transfer> Broadcast(const at::Tensor& tensor, int root) override {
    owner_.Check({group_, CollectiveKind::kBroadcast, &tensor, root});
    return inner_.Broadcast(tensor, root);
  }
  std::unique_ptr<Transfer> AllGather(const at::Tensor& whole, const at::Tensor& part) override {
    owner_.Check({group_, CollectiveKind::kAllGather, &part});
    return inner_.AllGather(whole, part);
  }
  std::unique_ptr<Transfer> ReduceScatter(const at::Tensor& part,
                                          const at::Tensor& whole) override {
    owner_.Check({group_, CollectiveKind::kReduceScatter, &whole});
    return inner_.ReduceScatter(part, whole);
  }
  std::unique_ptr<Transfer> AllToAll(const at::Tensor& received, at::IntArrayRef received_counts,
                                     const at::Tensor& sent, at::IntArrayRef sent_counts) override {
    owner_.Check({group_, CollectiveKind::kAllToAll, &sent});
    return inner_.AllToAll(received, received_counts, sent, sent_counts);
  }
  Communicator& ForCounts() override {
    owner_.Check({group_, CollectiveKind::kAllToAll, nullptr});
    return inner_;
  }

 private:
  [[noreturn]] void RefuseMessage() const {
    throw Error(Code::kCollectiveMismatch,
                fmt::format("a layer sends or receives in the {} group, which no plan holds",
                            GroupName(group_)),
                "use a collective, and list it in the layer");
  }

  LayerCalls& owner_;
  Group group_;
  Communicator& inner_;
};

LayerCalls::LayerCalls(const Job& job, int rank, const LayerGroups& groups)
    : job_(job), rank_(rank), checked_(groups) {
  for (auto& [group, communicator] : checked_) {
    if (!job.ChecksCallsIn(group)) continue;
    communicator =
        owned_.emplace_back(std::make_unique<CheckedGroup>(*this, group, *communicator)).get();
  }
}

LayerCalls::~LayerCalls() = default;

void LayerCalls::List(const LayerSpec& layer, Phase phase, Pass pass, const Symbols& symbols,
                      bool may_wait, ListedCalls& calls) const {
  if (layer.collectives.empty()) return;
  const Lookup values = [&](const std::string& name, std::optional<int64_t>) {
    const auto found = symbols.find(name);
    return found != symbols.end() ? found->second : job_.sizes.PositionValue(name, rank_);
  };
  for (const CollectiveSpec& spec : layer.collectives) {
    if (spec.pass != pass || !spec.RunsIn(phase) || Evaluate(spec.when, values) == 0) continue;
    ListedCall call{.layer = &layer, .spec = &spec, .elements = 1, .may_wait = may_wait};
    for (size_t i = 0; spec.tensor && i < spec.tensor->shape.size(); ++i) {
      call.elements =
          SaturatingMultiply(call.elements, Evaluate(spec.tensor->shape[i], values).value());
    }
    if (spec.root) {
      const std::vector<int> members = job_.sizes.RanksAlong(AxesOf(spec.group), rank_);
      call.root =
          std::ranges::find(members, Evaluate(*spec.root, values).value()) - members.begin();
    }
    calls.push_back(call);
  }
}

// The members agree on elements, and not on their shape. Bools are summed as integers.
bool LayerCalls::Matches(const Made& made, const ListedCall& listed) {
  const CollectiveSpec& spec = *listed.spec;
  if (made.group != spec.group) return false;
  if (!spec.tensor) return made.kind == CollectiveKind::kAllReduce;
  if (made.kind != spec.kind || made.root != listed.root) return false;
  if (made.tensor == nullptr) return true;
  const at::ScalarType type = ScalarTypeOf(spec.tensor->dtype);
  const bool sums =
      made.kind == CollectiveKind::kAllReduce || made.kind == CollectiveKind::kReduceScatter;
  return made.tensor->scalar_type() == (sums && type == at::kBool ? at::kInt : type) &&
         (made.kind == CollectiveKind::kAllToAll ? made.tensor->numel() <= listed.elements
                                                 : made.tensor->numel() == listed.elements);
}

void LayerCalls::Check(const Made& made) {
  if (!pass_) return;
  ListedCalls& due = pass_->due;
  while (!due.empty() && due.front().may_wait && !Matches(made, due.front())) {
    pass_->waiting.push_back(due.front());
    due.pop_front();
  }
  if (!due.empty() && Matches(made, due.front())) {
    if (made.tensor != nullptr) due.pop_front();
    return;
  }
  throw Error(
      Code::kCollectiveMismatch,
      fmt::format("a layer starts {}{} over the {} group, but the plan has {}",
                  CollectiveSpec{.kind = made.kind}.KindTitle(),
                  made.tensor != nullptr ? fmt::format(" of {}", DescribeTensor(*made.tensor)) : "",
                  GroupName(made.group),
                  due.empty() ? "no further call in this pass" : Describe(due.front())),
      kRemedy);
}

ListedCalls LayerCalls::EndPass() {
  RunningPass pass = *std::exchange(pass_, std::nullopt);
  for (const ListedCall& call : pass.due) {
    if (!call.may_wait) {
      throw Error(Code::kCollectiveMismatch,
                  fmt::format("the {} pass has ended without {}",
                              pass.pass == Pass::kForward ? "forward" : "backward", Describe(call)),
                  kRemedy);
    }
    pass.waiting.push_back(call);
  }
  for (ListedCall& call : pass.waiting) call.may_wait = false;
  return std::move(pass.waiting);
}

}  // namespace ppc::runtime
