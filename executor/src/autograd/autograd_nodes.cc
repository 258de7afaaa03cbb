#include "autograd/autograd_nodes.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <array>
#include <map>
#include <mutex>
#include <string_view>
#include <typeinfo>
#include <utility>

#include "ppc/executor/split_backward.h"

namespace ppc {
namespace {

namespace autograd = torch::autograd;
namespace generated = torch::autograd::generated;
using autograd::Node;

constexpr std::array<size_t, 2> kFirstTwo = {0, 1};
constexpr std::array<size_t, 2> kAfterBias = {1, 2};

// Generated nodes have no base class of their own, and name() may call into Python.
bool IsGenerated(const Node& node) {
  return std::string_view(typeid(node).name()).starts_with("N5torch8autograd9generated");
}

template <typename Kind>
bool Is(const Node& node) {
  return typeid(node) == typeid(Kind);
}

// The gradient of each factor reads the other one.
template <typename Product>
void ReleaseUnread(Node& node, autograd::SavedVariable Product::* left,
                   autograd::SavedVariable Product::* right) {
  if (!Is<Product>(node)) return;
  auto& product = static_cast<Product&>(node);
  const std::span<const size_t> edges = FactorEdges(node);
  // Unlike reset_data(), this leaves what the forward pass leaves for a factor it does not save.
  if (!node.should_compute_output(edges[0])) product.*right = autograd::SavedVariable();
  if (!node.should_compute_output(edges[1])) product.*left = autograd::SavedVariable();
}

struct Declared {
  std::mutex mutex;
  std::map<std::string, NodeKind> kinds;  // by the node's name
};

Declared& TheDeclared() {
  static Declared declared;
  return declared;
}

void FollowHistory(const at::Tensor& follower, const at::Tensor& tensor) {
  const auto node = MakeNode<autograd::Identity>();
  node->add_next_edge(autograd::impl::gradient_edge(tensor));
  autograd::set_history(follower, node);
}

}  // namespace

void DeclareSplittable(std::string node_name, bool communicates) {
  const std::scoped_lock lock(TheDeclared().mutex);
  TheDeclared().kinds[std::move(node_name)] =
      communicates ? NodeKind::kCommunicates : NodeKind::kPlain;
}

at::Tensor WritableAlias(const at::Tensor& leaf) {
  if (!leaf.requires_grad()) return leaf;
  at::Tensor alias(leaf.unsafeGetTensorImpl()->shallow_copy_and_detach(
      autograd::impl::version_counter(leaf), /*allow_tensor_metadata_change=*/true));
  if (at::GradMode::is_enabled()) FollowHistory(alias, leaf);
  return alias;
}

at::Tensor HistoryOf(const at::Tensor& tensor) {
  if (!tensor.requires_grad()) return {};
  if (tensor.layout() != at::kStrided) return tensor;
  at::Tensor history = at::empty({0}, tensor.options());
  history.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(),
                                                       std::vector<int64_t>(tensor.dim()));
  FollowHistory(history, tensor);
  return history;
}

NodeKind KindOf(const Node& node) {
  if (IsGenerated(node) || Is<autograd::AccumulateGrad>(node) || Is<autograd::Identity>(node) ||
      Is<autograd::CopyBackwards>(node) || Is<autograd::NotImplemented>(node)) {
    return NodeKind::kPlain;
  }
  if (Is<autograd::CopySlices>(node)) {
    const auto& in_place = static_cast<const autograd::CopySlices&>(node).fn;
    return in_place ? KindOf(*in_place) : NodeKind::kPlain;
  }
  const std::string name = node.name();
  const std::scoped_lock lock(TheDeclared().mutex);
  const auto found = TheDeclared().kinds.find(name);
  return found == TheDeclared().kinds.end() ? NodeKind::kOpaque : found->second;
}

std::span<const size_t> FactorEdges(const Node& node) {
  if (node.num_outputs() < 2) return {};
  if (Is<generated::AddmmBackward0>(node) || Is<generated::BaddbmmBackward0>(node)) {
    return kAfterBias;
  }
  if (Is<generated::MmBackward0>(node) || Is<generated::BmmBackward0>(node) ||
      Is<generated::ConvolutionBackward0>(node)) {
    return kFirstTwo;
  }
  return {};
}

// A convolution's backward takes both factors whatever it computes.
void ReleaseUnreadFactors(Node& product) {
  using generated::AddmmBackward0;
  using generated::BaddbmmBackward0;
  using generated::BmmBackward0;
  using generated::MmBackward0;
  ReleaseUnread(product, &AddmmBackward0::mat1_, &AddmmBackward0::mat2_);
  ReleaseUnread(product, &BaddbmmBackward0::batch1_, &BaddbmmBackward0::batch2_);
  ReleaseUnread(product, &BmmBackward0::self_, &BmmBackward0::mat2_);
  ReleaseUnread(product, &MmBackward0::self_, &MmBackward0::mat2_);
}

autograd::Edge ReplaceEdge(Node& node, size_t index, autograd::Edge target) {
  // An in-place operation on a view is wrapped, and the two must agree on all edges but the first.
  if (index > 0 && Is<autograd::CopySlices>(node)) {
    const auto& in_place = static_cast<autograd::CopySlices&>(node).fn;
    if (in_place) ReplaceEdge(*in_place, index, target);
  }
  return std::exchange(node.next_edges()[index], std::move(target));
}

}  // namespace ppc
