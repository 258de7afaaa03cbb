// The compiler and the verifier, for Python. A model crosses as JSON.
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "bindings.h"
#include "ppc/compiler/devices.h"
#include "ppc/compiler/simulate.h"
#include "ppc/driver/driver.h"
#include "ppc/schemas/text.h"
#include "ppc/verifier/prover.h"

namespace ppc::python {
namespace {

using ReleaseGil = py::call_guard<py::gil_scoped_release>;

Verdict Proved(Verdict verdict) {
  if (!verdict.plan) throw Error(std::move(verdict.diagnostics));
  return verdict;
}

Verdict CompileJson(std::string json, const std::string& name, int effort) {
  return Proved(CompileAndVerify(ParseModel(std::move(json), name), {.effort = effort}));
}

const Job& JobOf(const Verdict& verdict) { return verdict.plan.value().job(); }

std::vector<LayerSpec> Copies(const Verdict& verdict) {
  std::vector<LayerSpec> copies;
  for (const LayerSpec& layer : JobOf(verdict).layers)
    copies.insert(copies.end(), layer.repeat, layer);
  return copies;
}

// The copies that hold each tie.
std::vector<std::vector<int>> Ties(const Verdict& verdict) {
  const Job& job = JobOf(verdict);
  std::vector<std::vector<int>> ties;
  for (const TieSpec& tie : job.ties) {
    std::vector<int>& copies = ties.emplace_back();
    for (int copy = 0; copy < job.copy_count(); ++copy) {
      if (job.Holds(tie, copy, 1)) copies.push_back(copy);
    }
  }
  return ties;
}

using Shares = std::vector<std::pair<std::string_view, int64_t>>;

std::tuple<int64_t, double, std::vector<int64_t>, Shares> SimulateStep(const Verdict& verdict) {
  const Simulation simulation = Simulate(verdict.plan.value().plan());
  std::vector<int64_t> peaks(simulation.ranks.size());
  std::ranges::transform(simulation.ranks, peaks.begin(), &Simulation::Rank::peak_bytes);
  return {simulation.issued_time, simulation.Bubble(simulation.issued_time), peaks,
          simulation.shares.Named()};
}

// Neighbouring layers that are alike: their kind's index, a name, their number, and `recompute`.
using Run = std::tuple<int, std::string, uint32_t, bool>;

// What a search needs to know of a plan that nothing has proved. Parsing takes longer than all the
// rest, so `kinds` has each kind of layer once, and serves many calls.
std::map<std::string, int64_t> SimulateRuns(const ModelFile& kinds, const std::vector<Run>& runs,
                                            const std::string& schedule) {
  ModelFile file = kinds;
  file.model.clear_layers();
  for (const auto& [kind, name, count, recompute] : runs) {
    v1::Layer& layer = *file.model.add_layers() = kinds.model.layers().at(kind);
    layer.set_name(name);
    layer.set_repeat(count);
    layer.set_recompute(recompute);
  }
  if (v1::Schedule::Kind kind{}; v1::Schedule::Kind_Parse(schedule, &kind))
    file.model.mutable_schedule()->set_kind(kind);
  const PlanFile compiled = CompileOrThrow(file);
  const Simulation simulation = Simulate(*compiled.plan);
  int64_t mean_busy = 0;
  for (const Simulation::Rank& rank : simulation.ranks)
    mean_busy += rank.busy / std::ssize(simulation.ranks);
  return {{"time", simulation.issued_time},
          {"mean_busy", mean_busy},
          {"data_time", simulation.shares.data},
          {"peak_bytes", simulation.PeakBytes()},
          {"activation_bytes", simulation.PeakActivationBytes()}};
}

void BindDevices(py::module_& module) {
  py::class_<Device>(module, "Device", py::module_local())
      .def_readonly("name", &Device::name)
      .def_readonly("memory_gib", &Device::memory_gib)
      .def_readonly("half_tflops", &Device::half_tflops)
      .def_readonly("single_tflops", &Device::single_tflops)
      .def_readonly("share_of_peak", &Device::share_of_peak)
      .def("memory_bytes_per_second", &Device::MemoryBytesPerSecond)
      .def("links", [](const Device& device, int64_t devices_per_node, double internode_gbps) {
        return Encode(device.Links(devices_per_node, internode_gbps), Encoding::kJson);
      });
  module.def("devices", [] { return std::vector(Devices().begin(), Devices().end()); });
  module.def("usable_bytes", [](double memory_gib) {
    Device device{};
    device.memory_gib = memory_gib;
    return device.UsableBytes();
  });
}

std::vector<std::string> ScheduleNames() {
  std::vector<std::string> names;
  for (int kind = v1::Schedule::Kind_MIN; kind <= v1::Schedule::Kind_MAX; ++kind) {
    names.emplace_back(v1::Schedule::Kind_Name(static_cast<v1::Schedule::Kind>(kind)));
  }
  return names;
}

Expr Parsed(const std::string& text) {
  SyntaxError error;
  if (const std::optional<Expr> expr = ParseExpression(text, error)) return *expr;
  throw Error(Code::kUndecided,
              fmt::format("cannot reason about {}: {}", Quoted(text), error.message),
              "simplify how the layer computes its sizes, or narrow the ranges of the dimensions");
}

using Range = std::tuple<std::string, int64_t, int64_t>;

// The smallest values for which all conditions hold, or nothing if there are none.
std::optional<Values> FindExample(Prover& prover, const std::vector<Range>& ranges,
                                  const std::vector<std::string>& conditions) {
  Query query;
  for (const auto& [name, min, max] : ranges) query.variables.push_back({name, {min, max}});
  for (const std::string& text : conditions) query.conditions.push_back(Parsed(text));
  Answer answer = prover.Solve(query);
  if (answer.kind == Answer::Kind::kImpossible) return std::nullopt;
  if (answer.kind == Answer::Kind::kExample) return std::move(answer.example);
  throw Error(Code::kUndecided,
              fmt::format("the solver could not decide whether {} can hold",
                          Quoted(AllOf(query.conditions).ToString())),
              "narrow the ranges of the dimensions");
}

}  // namespace

void BindPlans(py::module_& module) {
  py::class_<Verdict>(module, "Plan", py::module_local())
      .def_readonly("proved", &Verdict::proved)
      .def_readonly("assumed", &Verdict::assumed)
      .def_readonly("estimated", &Verdict::estimated)
      .def_property_readonly("warnings", [](const Verdict& of) { return ToPython(of.diagnostics); })
      .def_property_readonly("job", JobOf)
      .def("digest", [](const Verdict& of) { return of.plan->Digest(); })
      .def("model_json",
           [](const Verdict& of) { return Encode(of.judged->model, Encoding::kJson); })
      .def("stages", [](const Verdict& of) { return of.judged->stages; })
      .def("layers", Copies)
      .def("ties", Ties)
      .def("simulate", SimulateStep, ReleaseGil())
      .def(
          "save",
          [](const Verdict& verdict, const std::string& path) {
            WritePlan(verdict.plan.value().plan(), path);
          },
          ReleaseGil());
  py::class_<Prover>(module, "Prover", py::module_local())
      .def(py::init([] { return std::make_unique<Prover>(VerifyOptions().solver_limit); }))
      .def("find", FindExample);
  module.def("compile", CompileJson, ReleaseGil());
  py::class_<ModelFile>(module, "Kinds", py::module_local())
      .def(py::init([](std::string json, const std::string& name) {
        return ParseModel(std::move(json), name);
      }))
      .def("simulate", SimulateRuns, ReleaseGil());
  module.def(
      "load_plan", [](const std::string& path) { return Proved(Verify(ReadPlan(path))); },
      ReleaseGil());
  module.def("save_model", [](std::string json, const std::string& path) {
    WriteMessage(ParseModel(std::move(json)).model, path);
  });
  module.def("schedule_names", ScheduleNames);
  BindDevices(module);
}

}  // namespace ppc::python
