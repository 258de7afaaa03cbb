// Follows one microbatch through a stage as the executor runs it, counting references to blocks of
// memory. A tensor between two layers is one block, however many layers save it or pass it on.
#include "ppc/schemas/stage_memory.h"

#include <algorithm>
#include <ranges>
#include <span>
#include <utility>

#include "ppc/schemas/arithmetic.h"

namespace ppc {
namespace {

using Member = LayerMemory::Member;
using Until = LayerMemory::Until;
using Blocks = std::vector<size_t>;

class Heap {
 public:
  // A block starts with one reference.
  size_t New(int64_t bytes) {
    blocks_.push_back({bytes});
    live_ += bytes;
    return blocks_.size() - 1;
  }
  // Someone else counts it for now. It costs `bytes` if it is still in use once they have let go.
  size_t Borrow(int64_t bytes) {
    blocks_.push_back({.borrowed_bytes = bytes});
    return blocks_.size() - 1;
  }
  size_t Hold(size_t block) {
    ++blocks_[block].references;
    return block;
  }
  Blocks Hold(const Blocks& blocks) {
    for (const size_t block : blocks) Hold(block);
    return blocks;
  }
  void Drop(size_t block) {
    if (--blocks_[block].references == 0) live_ -= blocks_[block].bytes;
  }
  void Drop(const Blocks& blocks) {
    for (const size_t block : blocks) Drop(block);
  }
  void Touch(WideInt temporary_bytes) { peak_ = std::max(peak_, live_ + temporary_bytes); }

  int64_t live() const { return Saturate(live_); }
  int64_t TakePeak() { return Saturate(std::max(live_, std::exchange(peak_, 0))); }
  int64_t BytesOf(size_t block) const {
    return blocks_[block].bytes + blocks_[block].borrowed_bytes;
  }
  int64_t StillBorrowed() const {
    WideInt bytes = 0;
    for (const Block& block : blocks_) bytes += block.references > 0 ? block.borrowed_bytes : 0;
    return Saturate(bytes);
  }

 private:
  struct Block {
    int64_t bytes = 0;
    int64_t borrowed_bytes = 0;
    int references = 1;
  };

  std::vector<Block> blocks_;
  WideInt live_ = 0;
  WideInt peak_ = 0;
};

// What one layer's forward has saved.
struct Saved {
  size_t own = 0;
  Blocks inputs;
  Blocks outputs;
  Blocks for_weights;  // those of both that the weight gradient needs
};

// Layers that share one backward pass: a recomputed or sharded one, or all that lie between such.
struct Segment {
  int first_copy = 0;
  int count = 0;
  bool recompute = false;
  Blocks inputs;
  size_t replay_state = 0;
  std::vector<Saved> saved;
};

class Microbatch {
 public:
  Microbatch(const Job& job, const StageSpan& place) : job_(&job), place_(place) {}

  void Forward(StageMemory& stage) {
    Blocks values = Given(First().inputs, &Member::type_bytes, place_.after_local);
    for (int copy = place_.first_copy; copy < End(); ++copy) {
      const bool recompute = job_->LayerOf(copy).recompute;
      if (segments_.empty() || segments_.back().recompute || recompute || job_->sizes.zero > 0) {
        segments_.push_back({copy, 0, recompute});
      }
      ++segments_.back().count;
    }
    for (Segment& segment : segments_) {
      segment.inputs = heap_.Hold(values);
      if (segment.recompute) segment.replay_state = heap_.New(At(segment.first_copy).replay_bytes);
      values = Run(segment, std::move(values));
      if (segment.recompute) Forget(segment);
    }
    if (place_.before_local) {
      handed_ = std::move(values);
    } else {
      Send(values, stage);
    }
    stage.held = heap_.live();
    stage.forward_peak = heap_.TakePeak();
  }

  // The rows of a microbatch are not scaled yet.
  void Evaluate(StageMemory& stage) {
    Blocks values = Given(First().inputs, &Member::type_bytes, false);
    for (int copy = place_.first_copy; copy < End(); ++copy) {
      const LayerMemory& layer = At(copy);
      const Blocks inputs = Arguments(layer, values);
      if (layer.eval_bytes) heap_.Touch(*layer.eval_bytes);
      Blocks outputs = Results(layer, inputs);
      heap_.Touch(layer.eval_bytes ? 0 : WideInt{layer.own_activation_bytes} + layer.forward.bytes);
      heap_.Drop(inputs);
      heap_.Drop(std::exchange(values, std::move(outputs)));
    }
    Send(values, stage);
    stage.result[0] += std::exchange(stage.held_result, 0);
    stage.forward_peak = heap_.TakePeak();
  }

  // Returns the peak. Afterwards only what the weight gradient needs is left.
  int64_t Backward(bool split) {
    heap_.Drop(handed_);
    Blocks gradients = Given(At(End() - 1).outputs, &Member::gradient_bytes, place_.before_local);
    for (Segment& segment : segments_ | std::views::reverse) {
      if (segment.recompute) heap_.Drop(Run(segment, heap_.Hold(segment.inputs)));
      const Blocks roots = heap_.Hold(gradients);
      const bool opaque =
          std::ranges::any_of(Copies(segment), [&](int copy) { return At(copy).opaque; });
      gradients = Differentiate(segment, std::move(gradients), split && !opaque);
      heap_.Drop(roots);
      heap_.Drop(segment.inputs);
      if (segment.recompute) heap_.Drop(segment.replay_state);
    }
    WideInt copies = 0;
    for (const Member& input : First().inputs) {
      copies += input.strided && !place_.after_local ? input.gradient_bytes : 0;
    }
    heap_.Touch(copies);
    heap_.Drop(gradients);
    return heap_.TakePeak();
  }

  int64_t Deferred() const { return SaturatingAdd(heap_.live(), heap_.StillBorrowed()); }

  // Beyond what was deferred, all of which is taken to last until the end.
  int64_t WeightRise() const {
    const Segment all{place_.first_copy, place_.count};
    WideInt waiting = 0;
    WideInt rise = 0;
    int64_t finishing = 0;
    for (const int copy : Copies(all) | std::views::reverse) {
      const LayerMemory::Pass& pass = At(copy).backward_weight;
      rise = std::max(rise, waiting + pass.bytes);
      waiting += pass.waiting;
      finishing = std::max(finishing, pass.finishing);
    }
    WideInt tied = 0;
    for (const int copy : Copies(all)) tied = std::max(tied, TiedGradients(all, copy));
    return Saturate(std::max(rise, waiting + finishing) + tied);
  }

 private:
  int End() const { return place_.first_copy + place_.count; }
  const LayerMemory& At(int copy) const { return *job_->LayerOf(copy).memory; }
  const LayerMemory& First() const { return At(place_.first_copy); }
  static std::ranges::iota_view<int, int> Copies(const Segment& segment) {
    return std::views::iota(segment.first_copy, segment.first_copy + segment.count);
  }

  // A receive slot outlasts all uses. A neighbour on the same rank lets go after its own backward.
  Blocks Given(std::span<const Member> members, int64_t Member::* size, bool local) {
    Blocks blocks;
    for (const Member& member : members) blocks.push_back(heap_.Borrow(local ? member.*size : 0));
    return blocks;
  }

  // Neighbours may disagree on their tuples. The verifier reports that; here nothing must break.
  Blocks Arguments(const LayerMemory& layer, const Blocks& values) {
    Blocks inputs;
    for (size_t i = 0; i < layer.inputs.size(); ++i) {
      const bool is_new = layer.inputs[i].copied || i >= values.size();
      inputs.push_back(is_new ? heap_.New(layer.inputs[i].type_bytes) : heap_.Hold(values[i]));
    }
    return inputs;
  }

  Blocks Results(const LayerMemory& layer, const Blocks& inputs) {
    Blocks outputs;
    for (const Member& output : layer.outputs) {
      outputs.push_back(output.view_of_input    ? heap_.Hold(inputs[*output.view_of_input])
                        : output.view_of_output ? heap_.Hold(outputs[*output.view_of_output])
                                                : heap_.New(output.storage_bytes));
    }
    return outputs;
  }

  // Builds the segment's graph. It takes over the references in `values`.
  Blocks Run(Segment& segment, Blocks values) {
    for (const int copy : Copies(segment)) {
      const LayerMemory& layer = At(copy);
      const Blocks inputs = Arguments(layer, values);
      Blocks outputs = Results(layer, inputs);
      Saved& saved = segment.saved.emplace_back(Saved{heap_.New(layer.own_activation_bytes)});
      heap_.Touch(layer.forward.bytes);
      const auto save = [&](std::span<const Member> members, const Blocks& blocks, Blocks& into) {
        for (size_t i = 0; i < members.size(); ++i) {
          if (members[i].needed != Until::kForward) into.push_back(heap_.Hold(blocks[i]));
          if (members[i].needed == Until::kWeightGradient) saved.for_weights.push_back(blocks[i]);
        }
      };
      save(layer.inputs, inputs, saved.inputs);
      save(layer.outputs, outputs, saved.outputs);
      heap_.Drop(inputs);
      heap_.Drop(std::exchange(values, std::move(outputs)));
    }
    return values;
  }

  void Forget(Segment& segment) {
    for (const Saved& saved : std::exchange(segment.saved, {})) {
      heap_.Drop(saved.own);
      heap_.Drop(saved.inputs);
      heap_.Drop(saved.outputs);
    }
  }

  void Send(const Blocks& values, StageMemory& stage) {
    const std::vector<Member>& outputs = At(End() - 1).outputs;
    Blocks message;
    WideInt bytes = 0;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const bool copied = outputs[i].strided && !place_.before_local;
      message.push_back(copied ? heap_.New(outputs[i].type_bytes) : heap_.Hold(values[i]));
      bytes += heap_.BytesOf(message.back());
    }
    heap_.Touch(0);
    heap_.Drop(values);
    const int64_t with_message = heap_.live();
    heap_.Drop(message);
    stage.result[0] = with_message - heap_.live();
    stage.held_result = Saturate(bytes - stage.result[0]);
  }

  // A tied weight's gradient waits for the last of its layers in a pass, and each sum is new.
  WideInt TiedGradients(const Segment& segment, int copy) const {
    const int later = segment.first_copy + segment.count - copy - 1;
    WideInt bytes = 0;
    for (const TieSpec& tie : job_->ties) {
      if (tie.parameter.requires_grad && later > 0 && job_->Holds(tie, copy + 1, later) &&
          job_->Holds(tie, segment.first_copy, copy - segment.first_copy + 1)) {
        bytes += WideInt{job_->Largest(tie.parameter.Bytes(), Phase::kTrain)} *
                 (job_->Holds(tie, copy, 1) ? 2 : 1);
      }
    }
    return bytes;
  }

  // It takes over the references in `gradients`, and returns those of the segment's inputs.
  Blocks Differentiate(const Segment& segment, Blocks gradients, bool split) {
    Blocks waiting;
    int64_t finishing = 0;
    for (const int copy : Copies(segment) | std::views::reverse) {
      const LayerMemory& layer = At(copy);
      const LayerMemory::Pass& pass = split ? layer.backward_input : layer.backward;
      const Saved& saved = segment.saved[copy - segment.first_copy];
      if (split) Defer(layer, saved, gradients);
      const size_t tied = heap_.New(split ? 0 : Saturate(TiedGradients(segment, copy)));
      const bool outputs_first = pass.with_outputs <= pass.with_gradients;
      heap_.Touch(std::min(pass.with_outputs, pass.with_gradients));
      heap_.Drop(outputs_first ? saved.outputs : gradients);
      heap_.Touch(std::max(pass.with_outputs, pass.with_gradients));
      heap_.Drop(outputs_first ? gradients : saved.outputs);
      heap_.Touch(pass.bytes);
      heap_.Drop({tied, saved.own});
      heap_.Drop(saved.inputs);
      if (split) heap_.New(layer.own_weight_grad_bytes);
      waiting.push_back(heap_.New(pass.waiting));
      finishing = std::max(finishing, pass.finishing);
      gradients.clear();
      for (const Member& input : layer.inputs) gradients.push_back(heap_.New(input.gradient_bytes));
    }
    heap_.Touch(finishing);
    heap_.Drop(waiting);
    return gradients;
  }

  void Defer(const LayerMemory& layer, const Saved& saved, const Blocks& gradients) {
    heap_.Hold(saved.for_weights);
    for (size_t i = 0; i < std::min(gradients.size(), layer.outputs.size()); ++i) {
      if (!layer.outputs[i].frees_gradient) heap_.Hold(gradients[i]);
    }
  }

  const Job* job_;
  StageSpan place_;
  Heap heap_;
  std::vector<Segment> segments_;
  Blocks handed_;  // to the next stage on this rank, which holds them until its backward
};

int64_t Scaled(WideInt bytes, int64_t rows, int64_t from_rows) {
  return Saturate(-FloorDivide(-bytes * rows, from_rows));
}

StageMemory FromTotals(const Job& job, const StageSpan& place, Phase phase) {
  const Work work = job.WorkOf(place.first_copy, place.count);
  const int64_t graph = work.activation_bytes + work.transient_bytes;
  if (phase == Phase::kEval) {
    return {.forward_peak = Scaled(graph, job.sizes.eval_micro, job.sizes.micro)};
  }
  return {
      .held = work.activation_bytes,
      .deferred = work.weight_grad_bytes,
      .forward_peak = graph,
      .backward_peak = graph,
      .input_peak = std::max(work.activation_bytes, work.weight_grad_bytes) + work.transient_bytes,
      .weight_peak = work.weight_grad_bytes};
}

int64_t RoundedBucketBytes(const Job& job, const StageSpan& place) {
  constexpr WideInt kLargest = (25 << 20) / 2;  // for the executor's default bucket_bytes
  WideInt gradients = 0;
  WideInt bytes = 0;
  for (int copy = place.first_copy; copy < place.first_copy + place.count; ++copy) {
    gradients += job.LayerOf(copy).memory->packed_gradients;
    bytes += job.LayerOf(copy).memory->packed_bytes;
  }
  return job.sizes.dp * job.sizes.cp > 1 && gradients > 1 ? Saturate(std::min(bytes, kLargest)) : 0;
}

}  // namespace

StageMemory MemoryOfStage(const Job& job, const StageSpan& place, Phase phase) {
  if (!job.layers.front().memory) return FromTotals(job, place, phase);
  StageMemory stage{.itemized = true};
  Microbatch whole(job, place);
  if (phase == Phase::kEval) {
    whole.Evaluate(stage);
    // Not all of it shrinks with the rows.
    const int64_t rows = std::max(job.sizes.eval_micro, job.sizes.micro);
    const auto scaled = [&](int64_t bytes) { return Scaled(bytes, rows, job.sizes.micro); };
    // A type such as [b, b] grows faster.
    WideInt excess = 0;
    for (const TensorType& type : job.LayerOf(place.first_copy + place.count - 1).outputs) {
      excess += std::max<int64_t>(0, job.Largest(type.Bytes(), Phase::kEval) -
                                         scaled(job.Largest(type.Bytes(), Phase::kTrain)));
    }
    stage.forward_peak = Saturate(scaled(stage.forward_peak) + 2 * excess);  // with a copy to send
    stage.result[0] = Saturate(scaled(stage.result[0]) + excess);
    return stage;
  }
  stage.closing = RoundedBucketBytes(job, place);
  whole.Forward(stage);
  Microbatch split = whole;
  stage.backward_peak = std::max(stage.held, whole.Backward(false));
  const int64_t input_peak = split.Backward(true);
  stage.deferred = split.Deferred();
  stage.input_peak = std::max({stage.held, input_peak, stage.deferred});
  stage.weight_peak = SaturatingAdd(stage.deferred, split.WeightRise());
  for (const Member& input : job.LayerOf(place.first_copy).memory->inputs) {
    stage.result[1] += input.gradient_bytes;
  }
  return stage;
}

ShardMemory ShardMemoryOfStage(const Job& job, const StageSpan& place) {
  if (job.sizes.zero == 0) return {};
  ShardMemory stage{.scatter_tail = job.LayerOf(place.first_copy).whole.gradients};
  // A shard of the sums is made only as its layer's whole sums go, unless it lies in a bucket.
  const bool has_buckets = job.sizes.CopiedOver(/*expert=*/false).count * job.sizes.cp > 1;
  int64_t largest_shards = 0;
  WholeBytes before;
  for (int copy = place.first_copy; copy < place.first_copy + place.count; ++copy) {
    const LayerSpec& layer = job.LayerOf(copy);
    const WholeBytes& whole = layer.whole;
    stage.kept_weights += job.sizes.zero == 3 ? whole.weights : 0;
    // Weights arrive in one buffer, and are copied out of it.
    stage.gather = std::max(stage.gather, whole.weights);
    stage.kept_gradients += whole.gradients - (has_buckets ? 0 : whole.gradient_shards);
    largest_shards = std::max(largest_shards, has_buckets ? 0 : whole.gradient_shards);
    stage.scatter = std::max(stage.scatter, whole.gradients + before.gradients);
    stage.early_gradients += layer.memory && layer.memory->opaque ? whole.gradients : 0;
    before = whole;
  }
  stage.brief_gather = 2 * stage.gather;
  stage.kept_gradients += largest_shards;
  return stage;
}

}  // namespace ppc
