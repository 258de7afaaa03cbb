// The executor, for Python. Calls release the GIL, and each layer takes it back while it runs.
#include "ppc/executor/executor.h"

#include <bit>

#include "calls.h"
#include "channel.h"
#include "core/held.h"
#include "ppc/executor/split_backward.h"
#include "transport.h"

namespace ppc::python {
namespace {

Fields UnwrapFields(const py::dict& given) {
  Fields fields;
  for (const auto& [name, tensor] : given) fields[name.cast<std::string>()] = Unwrap(tensor);
  return fields;
}

void WarnInPython(const std::string& text) {
  const py::gil_scoped_acquire gil;
  if (PyErr_WarnEx(PyExc_UserWarning, text.c_str(), 1) != 0) throw py::error_already_set();
}

std::chrono::milliseconds Milliseconds(py::handle seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::chrono::duration<double>(seconds.cast<double>()));
}

ExecutorOptions ReadOptions(const py::dict& given) {
  return {.device = at::Device(given["device"].cast<std::string>()),
          .timeout = Milliseconds(given["timeout"]),
          .startup_timeout = Milliseconds(given["startup_timeout"]),
          .broadcast_parameters = given.attr("get")("broadcast_parameters", true).cast<bool>(),
          .trace = given["trace"].cast<bool>(),
          .interrupted = InterruptWatch::Interrupted,
          .warn = WarnInPython,
          .count_size = given.attr("get")("count_size", 0).cast<int64_t>(),
          .metric_size = given.attr("get")("metric_size", 0).cast<int64_t>()};
}

// The caller keeps `source` alive.
MetricSource ReadMetricSource(py::handle source) {
  if (source.is_none()) return nullptr;
  return [source] {
    const py::gil_scoped_acquire gil;
    const py::object terms = source();
    return terms.is_none() ? at::Tensor() : Unwrap(terms);
  };
}

// A plain pointer, since pybind11 can pass only that between modules of different versions.
Rendezvous ReadRendezvous(py::handle given) {
  return {c10::intrusive_ptr<c10d::Store>::reclaim_copy(given.attr("store").cast<c10d::Store*>()),
          given.attr("rank").cast<int>(), given.attr("world").cast<int>(),
          given.attr("store_host").cast<std::optional<int>>()};
}

class PythonExecutor {
 public:
  PythonExecutor(py::handle proof, py::handle where, py::handle make_layer,
                 const py::dict& settings) {
    const auto& verdict =
        std::get<Verdict>(*std::bit_cast<const Held*>(proof.attr("address").cast<uintptr_t>()));
    const Rendezvous rendezvous = ReadRendezvous(where);
    ExecutorOptions options = ReadOptions(settings);
    if (settings.contains("dry_run_groups")) {
      options.transport = TransportOf(kept_.emplace_back(settings["dry_run_groups"]));
      options.treat_as_gpu = options.supervised = true;
    }
    const LayerFactory factory = [&](int index, const LayerSpec&) {
      const py::gil_scoped_acquire gil;
      return Adopt(make_layer(index));
    };
    executor_ = WithoutGil([&] {
      return std::make_shared<Executor>(verdict.plan.value(), rendezvous, factory, options);
    });
  }
  ~PythonExecutor() { Close(); }

  // A call that another thread is in keeps the executor until it returns.
  void Close() noexcept {
    std::shared_ptr<Executor> closing = std::move(executor_);
    Py_BEGIN_ALLOW_THREADS;
    closing.reset();
    Py_END_ALLOW_THREADS;
  }

  std::vector<Microbatch> Cut(const py::dict& batch, bool training) const {
    return CutBatch(Open()->plan().job(), training ? Phase::kTrain : Phase::kEval,
                    UnwrapFields(batch));
  }

  Microbatch Pad(const py::dict& fields, bool training) const {
    return PadMicrobatch(Open()->plan().job(), training ? Phase::kTrain : Phase::kEval,
                         UnwrapFields(fields));
  }

  double TrainStep(const std::vector<Microbatch>& microbatches, std::optional<double> total_weight,
                   double loss_scale, std::vector<double> counts, py::handle on_totals,
                   py::handle metrics) {
    StepOptions options{.total_weight = total_weight,
                        .loss_scale = loss_scale,
                        .counts = std::move(counts),
                        .metrics = ReadMetricSource(metrics)};
    if (!on_totals.is_none()) {
      options.on_totals = [on_totals](const std::vector<double>& totals) {
        const py::gil_scoped_acquire gil;
        on_totals(totals);
      };
    }
    return Keep(
        Call([&](Executor& executor) { return executor.TrainStep(microbatches, options); }));
  }

  void EvalStep(const std::vector<Microbatch>& microbatches) {
    Call([&](Executor& executor) { executor.EvalStep(microbatches); });
  }

  double FinishEval(py::handle metrics) {
    const MetricSource source = ReadMetricSource(metrics);
    return Keep(Call([&](Executor& executor) { return executor.FinishEval(source); }));
  }

  const std::vector<double>& metrics() const { return metrics_; }

  std::pair<double, bool> Clip(double max_norm, double loss_scale) {
    const GradientNorm result =
        Call([&](Executor& executor) { return executor.ClipGradients(max_norm, loss_scale); });
    return {result.norm, result.overflow};
  }

  void WriteTrace(const std::string& path) {
    Call([&](Executor& executor) { executor.WriteTrace(path); });
  }

  void Abandon(const std::string& reason) {
    if (executor_) Call([&](Executor& executor) { executor.Abandon(reason); });
  }

  std::pair<int64_t, int64_t> Where() const {
    return {Open()->position().pp_rank, Open()->position().dp_rank};
  }

  py::list Parameters() const { return Wrap(Open()->parameters()); }

  Channel InLayers(int group) const { return {Open(), static_cast<Group>(group)}; }
  Channel BetweenSteps(std::vector<int> ranks, bool of_plan) const {
    return {Open(), Channel::BetweenSteps{std::move(ranks), of_plan}};
  }

 private:
  double Keep(const Loss& result) {
    metrics_ = result.metrics;
    return result.loss;
  }

  std::shared_ptr<Executor> Open() const {
    if (executor_) return executor_;
    throw Error(Code::kBadInput, "the pipeline was closed", "make a new ppc.Pipeline");
  }

  template <typename Body>
  std::invoke_result_t<Body, Executor&> Call(const Body& body) {
    const std::shared_ptr<Executor> executor = Open();
    return WithoutGil([&] { return body(*executor); });
  }

  // The executor gets only a handle, so that it can be destroyed without the GIL.
  Layer Adopt(py::handle code) {
    // The loss runs inside the last layer, which hands its arguments to WithoutPadding.
    Layer layer{.handles_padding = true, .writes_input = code.attr("writes_input").cast<bool>()};
    for (const py::handle each : code.attr("parameters")) {
      layer.parameters.push_back(
          {each.attr("name").cast<std::string>(), Unwrap(each.attr("tensor")),
           each.attr("tie").cast<std::optional<int>>(), each.attr("sharded").cast<bool>(),
           each.attr("expert").cast<bool>()});
    }
    layer.buffers = UnwrapAll(py::getattr(code, "buffers", py::tuple()));
    const py::handle forward = kept_.emplace_back(code.attr("forward"));
    layer.forward = [forward](const LayerCall& call) {
      const py::gil_scoped_acquire gil;
      return UnwrapAll(forward(Wrap(call.inputs), Wrap(call.data), call.symbols.at("b"),
                               call.real_rows, call.microbatch, call.replay, call.filler));
    };
    return layer;
  }

  std::vector<py::object> kept_;  // what the executor has handles of
  std::vector<double> metrics_;   // of the last training step or evaluation pass
  std::shared_ptr<Executor> executor_;
};

void BindBatches(py::module_& module) {
  py::class_<Microbatch>(module, "Microbatch", py::module_local())
      .def_readonly("padding_rows", &Microbatch::padding_rows)
      .def("fields", [](const Microbatch& microbatch) {
        py::dict fields;
        for (const auto& [name, tensor] : microbatch.data) fields[name.c_str()] = Wrap(tensor);
        return fields;
      });
  module.def("without_padding", [](py::handle tensors, int64_t rows, int64_t real_rows) {
    return Wrap(WithoutPadding(UnwrapAll(tensors), rows, real_rows));
  });
  module.def("count_tokens", [](py::handle labels, int64_t ignored) {
    return CountTokens(Unwrap(labels), ignored);
  });
}

// A profile times a layer's backward as the executor will run it.
void BindSplitBackward(py::module_& module) {
  module.def("declare_splittable", DeclareSplittable);
  py::class_<PendingWeightGradients>(module, "PendingWeightGradients", py::module_local())
      .def("accumulate",
           [](PendingWeightGradients& pending) { WithoutGil([&] { pending.Accumulate(); }); });
  module.def("backward_input", [](py::handle outputs, py::handle gradients, py::handle inputs) {
    const Tensors lists[] = {UnwrapAll(outputs), UnwrapAll(gradients), UnwrapAll(inputs)};
    return WithoutGil([&] { return BackwardInput(lists[0], lists[1], lists[2]).weights; });
  });
}

}  // namespace

void BindExecutor(py::module_& module) {
  py::class_<PythonExecutor>(module, "Executor", py::module_local())
      .def(py::init<py::handle, py::handle, py::handle, const py::dict&>())
      .def("close", &PythonExecutor::Close)
      .def("cut", &PythonExecutor::Cut)
      .def("pad", &PythonExecutor::Pad)
      .def("train_step", &PythonExecutor::TrainStep, py::arg("microbatches"),
           py::arg("total_weight"), py::arg("loss_scale"), py::arg("counts") = py::tuple(),
           py::arg("on_totals") = py::none(), py::arg("metrics") = py::none())
      .def("eval_step", &PythonExecutor::EvalStep)
      .def("finish_eval", &PythonExecutor::FinishEval, py::arg("metrics") = py::none())
      .def("metrics", &PythonExecutor::metrics)
      .def("clip", &PythonExecutor::Clip)
      .def("write_trace", &PythonExecutor::WriteTrace)
      .def("abandon", &PythonExecutor::Abandon)
      .def("parameters", &PythonExecutor::Parameters)
      .def("in_layers", &PythonExecutor::InLayers)
      .def("between_steps", &PythonExecutor::BetweenSteps)
      .def("position", &PythonExecutor::Where);
  BindChannel(module);
  BindBatches(module);
  BindSplitBackward(module);
}

}  // namespace ppc::python
