#include "layers/missing_gradients.h"

#include <ATen/ops/zeros.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <bit>

#include "autograd/autograd_nodes.h"

namespace ppc::runtime {
namespace {

namespace autograd = torch::autograd;

// Repeated, it is a NaN that no arithmetic makes; as a double, it is near -4e306.
constexpr auto kMark = static_cast<int16_t>(0xff95);

// Not through a pointer: a transport's wait need only hold back later tensor operations.
at::Tensor WordsOf(const at::Tensor& tensor) { return tensor.view({-1}).view(at::kShort); }

}  // namespace

void MarkAsMissing(const at::Tensor& gradient) { WordsOf(gradient).fill_(kMark); }

bool IsMarkedAsMissing(const at::Tensor& gradient) {
  const at::Tensor words = WordsOf(gradient);
  return words[0].item<int16_t>() == kMark && words.eq(kMark).all().item<bool>();
}

void Reach::BeforeSegment(const Tensors& outputs, const Tensors& gradients) {
  ska::flat_hash_map<const autograd::Node*, Members> members;
  std::vector<const autograd::Node*> open;
  const auto visit = [&](const autograd::Node* node, Members more) {
    if (node == nullptr || (more & ~members[node]) == 0) return;
    members[node] |= more;
    open.push_back(node);
  };
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!gradients[i].defined() || !outputs[i].requires_grad()) continue;
    const Members own = inputs_.empty() ? Member(i) : inputs_[i];
    roots_ |= own;
    if (outputs[i].is_leaf()) leaves_[outputs[i].unsafeGetTensorImpl()] |= own;
    visit(outputs[i].grad_fn().get(), own);
  }
  while (!open.empty()) {
    const autograd::Node* node = open.back();
    open.pop_back();
    const Members own = members[node];
    if (const auto* leaf = dynamic_cast<const autograd::AccumulateGrad*>(node)) {
      leaves_[leaf->variable.unsafeGetTensorImpl()] |= own;
    } else if (KindOf(*node) == NodeKind::kOpaque) {
      opaque_ |= own;
    }
    for (const autograd::Edge& edge : node->next_edges()) visit(edge.function.get(), own);
  }
}

void Reach::AfterSegment(const Tensors& inputs, const Tensors& gradients) {
  inputs_.assign(inputs.size(), 0);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (gradients[i].defined()) inputs_[i] = Of(inputs[i].unsafeGetTensorImpl());
  }
}

void Reach::NoteArrivals(const at::Tensor& parameter, int count) {
  if (count > 0) arrivals_[parameter.unsafeGetTensorImpl()] += count;
}

// A gradient that the graph does not show came from inside an opaque node.
Reach::Members Reach::Of(const void* leaf) const {
  const auto found = leaves_.find(leaf);
  return found == leaves_.end() ? opaque_ : found->second;
}

void Reach::AddParameters(Members outputs, TensorSet& reached) const {
  for (const auto& [parameter, count] : arrivals_) {
    if (((Of(parameter) | (count > 1 ? opaque_ : 0)) & outputs) != 0) reached.insert(parameter);
  }
}

at::Tensor TableOfInputs(const Reaches& own, const Job& job, int stages) {
  int64_t width = 0;
  for (const LayerSpec& layer : job.layers) width = std::max(width, std::ssize(layer.inputs));
  at::Tensor table = at::zeros({stages, job.sizes.accumulation, width}, at::kLong);
  auto cells = table.accessor<int64_t, 3>();
  for (const auto& [stage, reaches] : own) {
    for (int64_t microbatch = 0; microbatch < std::ssize(reaches); ++microbatch) {
      std::ranges::copy(reaches[microbatch].inputs(), cells[stage][microbatch].data());
    }
  }
  return table;
}

Reached FollowLoss(const Reaches& own, const at::Tensor& table) {
  const auto cells = table.accessor<int64_t, 3>();
  Reached reached;
  for (int64_t microbatch = 0; microbatch < table.size(1); ++microbatch) {
    Reach::Members outputs = Reach::Member(0);  // the loss
    for (int stage = static_cast<int>(table.size(0)) - 1; stage >= 0; --stage) {
      if (own.contains(stage)) {
        const Reach& reach = own.at(stage)[microbatch];
        reach.AddParameters(outputs, reached.parameters);
        if (const Reach::Members zeros = reach.roots() & ~outputs) {
          reached.ran_on_zeros = {stage, std::countr_zero(zeros)};
        }
      }
      Reach::Members inputs = 0;
      for (int64_t i = 0; i < table.size(2); ++i) {
        const auto from = static_cast<Reach::Members>(cells[stage][microbatch][i]);
        if ((from & outputs) != 0) inputs |= Reach::Member(i);
      }
      outputs = inputs;
    }
  }
  return reached;
}

}  // namespace ppc::runtime
