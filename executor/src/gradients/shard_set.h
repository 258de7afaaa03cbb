// Parameters that are gathered and scattered together, in flat buffers: those of one layer or tie
// that have one dtype and one group, and all train or are all frozen.
//
// A flat buffer has a row for each member of the group, and that row has the member's shard of each
// parameter in turn. Autograd's gradients are summed straight into such a buffer.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "gradients/accumulator.h"
#include "groups/handshake.h"
#include "groups/rank_group.h"

namespace ppc::runtime {

class ShardSet {
 public:
  // With `frees_weights`, a layer's tensor has memory only while it is gathered.
  ShardSet(std::string name, RankGroup& group, bool frees_weights)
      : name_(std::move(name)), group_(group), frees_weights_(frees_weights) {}
  ShardSet(const ShardSet&) = delete;
  ShardSet& operator=(const ShardSet&) = delete;

  // The result belongs to this rank's shard of `whole`. `owner` is for messages.
  std::unique_ptr<Accumulator> Add(const at::Tensor& whole, std::string owner);
  void CompareLayout(Handshake& handshake) const;
  // Fills the shards from the layers' tensors: the first member's, or else each one's own. A tensor
  // whose storage is empty has no values yet, and the trainer fills its shard.
  void Cut(bool from_first);

  void BeginTraining();
  // It may come at any point.
  void EndStep();

  // These two do nothing if the weights are whole already.
  void StartGather();
  void FinishGather();
  // Each call of Keep makes Release do nothing, until a call of LetGo.
  void Keep() { ++keepers_; }
  void LetGo() { --keepers_; }
  void Release();

  void StartScatter();
  // Adds this rank's part to its accumulators. It does nothing if no scatter is under way.
  void FinishScatter();

 private:
  class Tap;
  struct Member {
    std::string owner;
    at::Tensor whole;
    std::optional<int64_t> dimension;
    int64_t chunk = 1;  // the length of a padded shard along it
    int64_t offset = 0;
    Accumulator* accumulator = nullptr;
    at::Tensor memory = {};  // the bytes of `whole`, if they are ever freed
    int64_t version = 0;     // of `whole`, when it was gathered
    decltype(torch::autograd::Edge::function) node = {};  // autograd's accumulator, in a step
    const Tap* tap = nullptr;
  };

  at::Tensor NewBuffer(at::ScalarType type) const;
  // A member's padded shards, with the group along a new first dimension.
  static at::Tensor ShardsIn(const at::Tensor& buffer, const Member& member);
  at::Tensor OwnShardIn(const at::Tensor& buffer, const Member& member) const;
  at::Tensor OwnPartOf(const at::Tensor& whole, const Member& member) const;
  // Calls `act` on each piece of a whole tensor, with the place of that piece in the buffer.
  template <typename Act>
  static void ForEachPiece(const at::Tensor& whole, const at::Tensor& buffer, const Member& member,
                           const Act& act);
  void AddGradient(Member& member, const at::Tensor& gradient);
  void CheckUnwritten() const;

  std::string name_;
  RankGroup& group_;
  bool frees_weights_;
  bool trains_ = false;
  std::deque<Member> members_;  // The taps point into it.
  int64_t row_elements_ = 0;

  bool is_whole_ = false;
  int keepers_ = 0;
  at::Tensor arriving_;
  std::unique_ptr<Transfer> gather_;
  at::Tensor sums_;
  at::Tensor leaving_;
  std::unique_ptr<Transfer> scatter_;
};

}  // namespace ppc::runtime
