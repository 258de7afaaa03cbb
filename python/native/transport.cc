#include "transport.h"

#include <algorithm>

namespace ppc::python {
namespace {

// The executor lets go of it without the GIL.
using Object = std::shared_ptr<py::object>;

Object Hold(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

class PythonTransfer : public Transfer {
 public:
  explicit PythonTransfer(py::object wait) : wait_(Hold(std::move(wait))) {}

  void Wait() override {
    const py::gil_scoped_acquire gil;
    std::exchange(*wait_, {})();
  }

 private:
  Object wait_;
};

class PythonCommunicator : public Communicator {
 public:
  PythonCommunicator(py::object group, int rank, int size)
      : group_(Hold(std::move(group))), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::unique_ptr<Transfer> Send(std::span<const at::Tensor> tensors, int peer) override {
    return Start("send", Tensors(tensors.begin(), tensors.end()), peer);
  }
  std::unique_ptr<Transfer> Receive(std::span<const at::Tensor> tensors, int peer) override {
    return Start("receive", Tensors(tensors.begin(), tensors.end()), peer);
  }
  std::unique_ptr<Transfer> AllReduce(const at::Tensor& tensor, Reduction reduction) override {
    return Start("all_reduce", {tensor}, reduction == Reduction::kMax);
  }
  std::unique_ptr<Transfer> Broadcast(const at::Tensor& tensor, int root) override {
    return Start("broadcast", {tensor}, root);
  }
  std::unique_ptr<Transfer> AllGather(const at::Tensor& whole, const at::Tensor& part) override {
    return Start("all_gather", {whole, part});
  }
  std::unique_ptr<Transfer> ReduceScatter(const at::Tensor& part,
                                          const at::Tensor& whole) override {
    return Start("reduce_scatter", {part, whole});
  }
  std::unique_ptr<Transfer> AllToAll(const at::Tensor& received, at::IntArrayRef received_counts,
                                     const at::Tensor& sent, at::IntArrayRef sent_counts) override {
    return Start("all_to_all", {received, sent}, received_counts.vec(), sent_counts.vec());
  }

 private:
  template <typename... Arguments>
  std::unique_ptr<Transfer> Start(const char* method, const Tensors& tensors,
                                  const Arguments&... arguments) {
    const py::gil_scoped_acquire gil;
    return std::make_unique<PythonTransfer>(group_->attr(method)(Wrap(tensors), arguments...));
  }

  Object group_;
  int rank_;
  int size_;
};

class PythonTransport : public Transport {
 public:
  PythonTransport(py::handle connect, int rank) : connect_(connect), rank_(rank) {}

  Communicator& Connect(const CommunicatorSpec& spec) override {
    const py::gil_scoped_acquire gil;
    return *groups_.emplace_back(std::make_unique<PythonCommunicator>(
        connect_(spec.name, spec.ranks), std::ranges::find(spec.ranks, rank_) - spec.ranks.begin(),
        std::ssize(spec.ranks)));
  }

  void Synchronize() override {}
  TransportHealth Poll() override { return {}; }
  void Abort() override {}

 private:
  py::handle connect_;
  int rank_;
  std::vector<std::unique_ptr<PythonCommunicator>> groups_;
};

}  // namespace

TransportFactory TransportOf(py::handle connect) {
  return [connect](const TransportContext& context) {
    return std::make_unique<PythonTransport>(connect, context.rank);
  };
}

}  // namespace ppc::python
