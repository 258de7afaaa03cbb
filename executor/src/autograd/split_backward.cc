// The graph is cut in two, and LibTorch's engine runs each part once.
//
// A node is *early* if it leads to an input of the stage or to a collective, and *late* otherwise.
// No late node leads to an early one, so every edge across the cut leaves an early node, in one of
// two ways:
//
// - A product (a linear layer or a convolution) is *deferred*. It runs in both halves, first with
//   only its early edges and then with only its late ones, and keeps its gradient in between.
// - Any other node, such as a normalisation, finds its weight gradients almost for free, and they
//   are smaller than what it would have to keep. It runs once, and its late edges end in a sink.
//
// Only early nodes are edited. Late ones may be shared with other microbatches, as autocast's
// cached casts are, and every hook stays on the one run that sees the whole gradient.
#include "ppc/executor/split_backward.h"

#include <c10/util/flat_hash_map.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <stdexcept>
#include <utility>

#include "autograd/autograd_nodes.h"

namespace ppc {
namespace {

namespace autograd = torch::autograd;
using autograd::Edge;
using autograd::edge_list;
using autograd::Node;
using autograd::variable_list;
using NodePointer = decltype(Edge::function);

// Where a backward pass starts.
struct Roots {
  edge_list edges;
  variable_list gradients;

  void Add(Edge edge, at::Tensor gradient) {
    edges.push_back(std::move(edge));
    gradients.push_back(std::move(gradient));
  }

  void Run(bool keep_graph) const {
    if (edges.empty()) return;
    autograd::Engine::get_default_engine().execute(edges, gradients, keep_graph,
                                                   /*create_graph=*/false,
                                                   /*accumulate_grad=*/true);
  }
};

Roots FindRoots(at::TensorList outputs, at::TensorList gradients) {
  if (outputs.size() != gradients.size()) {
    throw std::invalid_argument(
        fmt::format("the backward pass got {} outputs but {} gradients; pass an undefined tensor "
                    "for an output that has none",
                    outputs.size(), gradients.size()));
  }
  Roots roots;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].defined() || !outputs[i].requires_grad() || !gradients[i].defined()) continue;
    // The engine would sum a larger gradient down to size without a word.
    if (outputs[i].sizes() != gradients[i].sizes()) {
      throw std::invalid_argument(c10::str("output ", i, " of the stage has shape ",
                                           outputs[i].sizes(), ", but its gradient has shape ",
                                           gradients[i].sizes()));
    }
    roots.Add(autograd::impl::gradient_edge(outputs[i]), gradients[i]);
  }
  return roots;
}

// Takes the inputs' gradients after their tensor hooks, just before they would be added to .grad.
class InputTaps {
 public:
  explicit InputTaps(at::TensorList inputs) : gradients_(inputs.size()) {
    for (size_t i = 0; i < inputs.size(); ++i) RequireLeaf(inputs[i], i);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i].defined()) continue;
      NodePointer leaf = autograd::impl::try_get_grad_accumulator(inputs[i]);
      if (!leaf) continue;  // No graph uses this input.
      leaf->add_pre_hook(std::make_unique<Tap>(&gradients_[i]));
      const autograd::FunctionPreHook* tap = leaf->pre_hooks().back().get();
      taps_.emplace_back(std::move(leaf), tap);
    }
  }

  InputTaps(const InputTaps&) = delete;
  InputTaps& operator=(const InputTaps&) = delete;

  ~InputTaps() {
    for (const auto& tap : taps_) {
      std::erase_if(tap.first->pre_hooks(),
                    [&](const auto& hook) { return hook.get() == tap.second; });
    }
  }

  bool Contains(const Node* node) const {
    return std::ranges::any_of(taps_, [&](const auto& tap) { return tap.first.get() == node; });
  }

  std::vector<at::Tensor> TakeGradients() { return std::move(gradients_); }

 private:
  class Tap : public autograd::FunctionPreHook {
   public:
    explicit Tap(at::Tensor* destination) : destination_(destination) {}

    variable_list operator()(const variable_list& gradients) override {
      // An opaque node that runs a backward pass of its own can bring a second gradient.
      if (gradients[0].defined()) {
        *destination_ = destination_->defined() ? destination_->add(gradients[0]) : gradients[0];
      }
      return variable_list(1);
    }

   private:
    at::Tensor* destination_;
  };

  static void RequireLeaf(const at::Tensor& input, size_t index) {
    if (!input.defined() || input.is_leaf()) return;
    throw std::invalid_argument(
        fmt::format("input {} of the stage is the result of {}; detach it before the forward pass",
                    index, input.grad_fn()->name()));
  }

  std::vector<at::Tensor> gradients_;
  std::vector<std::pair<NodePointer, const autograd::FunctionPreHook*>> taps_;
};

// Tells early nodes from late ones.
//
// A first stage has no input to lead to. There, a node is early if it leads to a product, so that
// the halves cost and release what they do in any other stage.
class Graph {
 public:
  Graph(const edge_list& roots, const InputTaps& inputs) {
    for (const Edge& root : roots) Visit(root.function, inputs);
  }

  const Node* opaque_node() const { return opaque_node_; }
  const std::vector<NodePointer>& nodes() const { return nodes_; }

  bool IsEarly(const Node* node) const {
    const Reach& reach = reach_.at(node);
    return reach.collective || (has_input_ ? reach.input : reach.product);
  }
  bool IsLate(const Edge& edge) const { return edge.is_valid() && !IsEarly(edge.function.get()); }

 private:
  struct Reach {
    bool input = false;
    bool product = false;
    bool collective = false;
  };

  // Depth first, without recursion: an unrolled loop makes a graph thousands of nodes deep.
  void Visit(const NodePointer& root, const InputTaps& inputs) {
    std::vector<std::pair<const NodePointer*, size_t>> path;
    const auto enter = [&](const NodePointer& node) {
      if (node && reach_.emplace(node.get(), Reach{}).second) path.emplace_back(&node, 0);
    };
    enter(root);
    while (!path.empty()) {
      const NodePointer& node = *path.back().first;
      if (const size_t next = path.back().second++; next < node->num_outputs()) {
        enter(node->next_edge(next).function);
      } else {
        Finish(node, inputs);
        path.pop_back();
      }
    }
  }

  void Finish(const NodePointer& node, const InputTaps& inputs) {
    const NodeKind kind = KindOf(*node);
    Reach reach{.input = node->num_outputs() == 0 && inputs.Contains(node.get()),
                .product = !FactorEdges(*node).empty(),
                .collective = kind == NodeKind::kCommunicates};
    for (const Edge& edge : node->next_edges()) {
      if (!edge.is_valid()) continue;
      const Reach& next = reach_.at(edge.function.get());
      reach.input |= next.input;
      reach.product |= next.product;
      reach.collective |= next.collective;
    }
    reach_[node.get()] = reach;
    has_input_ |= reach.input;
    if (kind == NodeKind::kOpaque) opaque_node_ = node.get();
    nodes_.push_back(node);
  }

  ska::flat_hash_map<const Node*, Reach> reach_;
  std::vector<NodePointer> nodes_;
  const Node* opaque_node_ = nullptr;
  bool has_input_ = false;
};

// Stands in for late nodes during the first half, and keeps the gradients that were meant for them.
class Sink : public Node {
 public:
  // Returns the input of this node that stands for `target`.
  uint32_t StandIn(const Edge& target) {
    input_metadata_.push_back(target.function->input_metadata(target.input_nr));
    targets_.push_back(target);
    return num_inputs() - 1;
  }

  void HandOver(PendingWeightGradients& pending) {
    for (size_t i = 0; i < gradients_.size(); ++i) {
      pending.Add(std::move(targets_[i]), std::move(gradients_[i]));
    }
    targets_.clear();
  }

  std::string name() const override { return "ppc::WeightGradientSink"; }

 private:
  variable_list apply(variable_list&& gradients) override {
    gradients_ = std::move(gradients);
    return {};
  }

  edge_list targets_;
  variable_list gradients_;
};

// The first half must keep the graph for the deferred products. This frees all the other nodes as
// they finish, so that its peak is no higher than it has to be.
class ReleaseAfterRun : public autograd::FunctionPostHook {
 public:
  explicit ReleaseAfterRun(Node* node) : node_(node) {}

  variable_list operator()(const variable_list& results, const variable_list&) override {
    if (node_ == nullptr) {
      throw std::logic_error("this graph has been used up by a split backward pass");
    }
    std::exchange(node_, nullptr)->release_variables();
    return results;
  }

 private:
  Node* node_;
};

// A product between its two runs.
class DeferredProduct {
 public:
  DeferredProduct(NodePointer node, const Graph& graph)
      : node_(std::move(node)), late_edges_(node_->num_outputs()) {
    for (size_t i = 0; i < late_edges_.size(); ++i) {
      if (graph.IsLate(node_->next_edge(i))) late_edges_[i] = ReplaceEdge(*node_, i, {});
    }
    node_->add_post_hook(std::make_unique<KeepGradient>(&gradient_));
  }

  DeferredProduct(const DeferredProduct&) = delete;
  DeferredProduct& operator=(const DeferredProduct&) = delete;
  ~DeferredProduct() { node_->post_hooks().clear(); }

  // A hook on the node's results expects them all at once.
  static bool Suits(const Node& node, const Graph& graph) {
    return node.post_hooks().empty() && std::ranges::any_of(FactorEdges(node), [&](size_t index) {
             return graph.IsLate(node.next_edge(index));
           });
  }

  void HandOver(PendingWeightGradients& pending) {
    node_->next_edges() = std::move(late_edges_);
    ReleaseUnreadFactors(*node_);
    // The hooks have fired, and the kept gradient is what they made of it.
    node_->tensor_pre_hooks().clear();
    node_->retains_grad_hooks().clear();
    node_->pre_hooks().clear();
    pending.Add(Edge(node_, 0), std::move(gradient_));
  }

 private:
  class KeepGradient : public autograd::FunctionPostHook {
   public:
    explicit KeepGradient(at::Tensor* destination) : destination_(destination) {}

    variable_list operator()(const variable_list& results,
                             const variable_list& gradients) override {
      *destination_ = gradients[0];
      return results;
    }

   private:
    at::Tensor* destination_;
  };

  NodePointer node_;
  edge_list late_edges_;
  at::Tensor gradient_;
};

// The edits that keep the first half inside the early nodes.
class Cut {
 public:
  Cut(const Graph& graph, const InputTaps& inputs) : inputs_(inputs) {
    for (const NodePointer& node : graph.nodes()) {
      if (node->num_outputs() == 0 || !graph.IsEarly(node.get())) continue;
      if (DeferredProduct::Suits(*node, graph)) {
        deferred_.emplace_back(node, graph);
      } else {
        Finalise(node, graph);
      }
    }
  }

  // Call this after the first half.
  void HandOver(PendingWeightGradients& pending) {
    for (DeferredProduct& product : deferred_) product.HandOver(pending);
    sink_->HandOver(pending);
    // A saved activation keeps its history alive, and that would keep the stage's inputs.
    for (const auto& [node, index] : input_edges_) ReplaceEdge(*node, index, {});
  }

 private:
  // Makes the node's first run its last.
  void Finalise(const NodePointer& node, const Graph& graph) {
    for (size_t i = 0; i < node->num_outputs(); ++i) {
      const Edge& edge = node->next_edge(i);
      if (graph.IsLate(edge)) {
        ReplaceEdge(*node, i, Edge(sink_, sink_->StandIn(edge)));
      } else if (inputs_.Contains(edge.function.get())) {
        input_edges_.emplace_back(node, i);
      }
    }
    node->add_post_hook(std::make_unique<ReleaseAfterRun>(node.get()));
  }

  const InputTaps& inputs_;
  decltype(MakeNode<Sink>()) sink_ = MakeNode<Sink>();
  std::deque<DeferredProduct> deferred_;  // Hooks point into these, so they must not move.
  std::vector<std::pair<NodePointer, size_t>> input_edges_;
};

PendingWeightGradients RunEarlyNodes(Roots roots, const Graph& graph, const InputTaps& inputs) {
  PendingWeightGradients pending;
  Roots early;
  for (size_t i = 0; i < roots.edges.size(); ++i) {
    if (graph.IsLate(roots.edges[i])) {
      pending.Add(std::move(roots.edges[i]), std::move(roots.gradients[i]));
    } else {
      early.Add(std::move(roots.edges[i]), std::move(roots.gradients[i]));
    }
  }
  Cut cut(graph, inputs);
  early.Run(/*keep_graph=*/true);
  cut.HandOver(pending);
  return pending;
}

}  // namespace

void PendingWeightGradients::Add(Edge edge, at::Tensor gradient) {
  if (!gradient.defined()) return;
  edges_.push_back(std::move(edge));
  gradients_.push_back(std::move(gradient));
}

void PendingWeightGradients::Accumulate() {
  Roots{std::exchange(edges_, {}), std::exchange(gradients_, {})}.Run(/*keep_graph=*/false);
}

InputBackward BackwardInput(at::TensorList outputs, at::TensorList output_gradients,
                            at::TensorList inputs) {
  Roots roots = FindRoots(outputs, output_gradients);
  InputTaps taps(inputs);
  const Graph graph(roots.edges, taps);
  InputBackward result;
  if (graph.opaque_node() != nullptr) {
    result.opaque_node = graph.opaque_node()->name();
    roots.Run(/*keep_graph=*/false);
  } else {
    result.weights = RunEarlyNodes(std::move(roots), graph, taps);
  }
  result.input_gradients = taps.TakeGradients();
  return result;
}

std::vector<at::Tensor> BackwardWhole(at::TensorList outputs, at::TensorList output_gradients,
                                      at::TensorList inputs) {
  // First, since it makes the node that the tap of a passed-through input sits on.
  const Roots roots = FindRoots(outputs, output_gradients);
  InputTaps taps(inputs);
  roots.Run(/*keep_graph=*/false);
  return taps.TakeGradients();
}

}  // namespace ppc
