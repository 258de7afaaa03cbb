#include "gradients/buffers.h"

#include <fmt/format.h>

#include "layers/tensor_check.h"

namespace ppc::runtime {
namespace {

// The strided tensors that hold its values.
Tensors PartsOf(const at::Tensor& buffer) {
  switch (buffer.layout()) {
    case at::kSparse:
      return {buffer._indices(), buffer._values()};
    case at::kSparseCsr:
    case at::kSparseBsr:
      return {buffer.crow_indices(), buffer.col_indices(), buffer.values()};
    case at::kSparseCsc:
    case at::kSparseBsc:
      return {buffer.ccol_indices(), buffer.row_indices(), buffer.values()};
    default:
      return {buffer};
  }
}

// An expanded tensor cannot be written to.
at::Tensor Unexpanded(at::Tensor tensor) {
  for (int64_t i = 0; i < tensor.dim(); ++i) {
    if (tensor.stride(i) == 0 && tensor.size(i) > 1) tensor = tensor.narrow(i, 0, 1);
  }
  return tensor;
}

}  // namespace

Buffers::Buffers(const std::map<int, Stage>& stages, RankGroup& group, Handshake& handshake)
    : group_(group) {
  for (const auto& [index, stage] : stages) {
    std::vector<std::string> layout;
    for (const Stage::LocalLayer& layer : stage.layers()) {
      for (const at::Tensor& buffer : layer.code.buffers) {
        if (!buffer.defined()) {
          throw Error(Code::kBadInput,
                      fmt::format("a buffer of {} is undefined", Stage::Name(layer)),
                      "give it its value in the layer factory, or leave it out");
        }
        for (const at::Tensor& part : PartsOf(buffer.detach())) {
          tensors_.push_back(Unexpanded(part));
          layout.push_back(fmt::format("a buffer {} in {}", DescribeTensor(tensors_.back()),
                                       Stage::Name(layer)));
        }
      }
    }
    if (group.size() == 1) continue;
    handshake.CompareLayout(fmt::format("the buffers of stage {}", index), group.ranks(), layout);
  }
}

// As bytes, since a buffer may have a dtype that no transport knows.
void Buffers::Broadcast(at::Device device, const std::function<void()>& synchronize) const {
  if (group_.size() == 1) return;
  for (const at::Tensor& tensor : tensors_) {
    if (tensor.numel() == 0) continue;
    const at::Tensor values = at::empty(tensor.sizes(), tensor.options().device(device));
    if (group_.rank() == 0) values.copy_(tensor);
    group_.Broadcast(values.view({-1}).view(at::kByte), 0)->Wait();
    synchronize();
    if (group_.rank() != 0) tensor.copy_(values);
  }
}

}  // namespace ppc::runtime
