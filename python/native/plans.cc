// The compiler and the verifier, for Python. A model crosses as JSON.
#include <fmt/format.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>

#include "bindings.h"
#include "ppc/compiler/compile.h"
#include "ppc/compiler/simulate.h"
#include "ppc/schemas/text.h"
#include "ppc/verifier/prover.h"

namespace ppc::python {
namespace {

using ReleaseGil = py::call_guard<py::gil_scoped_release>;

Verdict Proved(PlanFile file) {
  Verdict verdict = Verify(std::move(file));
  if (!verdict.plan) throw Error(std::move(verdict.diagnostics));
  return verdict;
}

Verdict CompileAndVerify(std::string json, const std::string& name, int effort) {
  const ModelFile model{ParseModel(std::move(json), name).model, SourceMap(name)};
  Compilation compiled = Compile(model, {.effort = effort});
  if (!compiled.diagnostics.ok()) {
    compiled.diagnostics.Append(VerifyDeclarations(model));
    throw Error(std::move(compiled.diagnostics));
  }
  Verdict verdict = Proved(std::move(compiled.file));
  verdict.diagnostics.Append(compiled.diagnostics);
  return verdict;
}

py::dict SizesOf(const Sizes& sizes) {
  using py::literals::operator""_a;
  return py::dict("world"_a = sizes.world(), "pipeline"_a = sizes.pp, "data"_a = sizes.dp,
                  "micro"_a = sizes.micro, "eval_micro"_a = sizes.eval_micro,
                  "accumulation"_a = sizes.accumulation);
}

py::list NamesOf(const Tuple& tuple) {
  py::list names;
  for (const TensorType& type : tuple) names.append(type.name);
  return names;
}

std::string ToJson(const v1::Model& model) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  std::string json;
  if (!google::protobuf::util::MessageToJsonString(model, &json, options).ok()) {
    throw Error(Code::kInternalError, "the plan's model has no JSON form");
  }
  return json;
}

// What Python needs to know of a plan.
py::dict Summary(const Verdict& verdict) {
  using py::literals::operator""_a;
  const v1::Plan& plan = verdict.plan.value().plan();
  const Job& job = verdict.plan.value().job();
  py::list stages;
  for (const v1::Stage& stage : plan.stages()) {
    stages.append(py::make_tuple(stage.first_layer(), stage.layer_count(), stage.rank()));
  }
  py::list layers;
  for (int copy = 0; copy < job.copy_count(); ++copy) {
    const LayerSpec& layer = job.LayerOf(copy);
    py::list reads;
    for (const int field : layer.reads) reads.append(job.data[field].name);
    layers.append(py::make_tuple(layer.name, NamesOf(layer.inputs), reads, layer.recompute));
  }
  py::list ties;
  for (const TieSpec& tie : job.ties) {
    py::list copies;
    for (int copy = 0; copy < job.copy_count(); ++copy) {
      if (job.Holds(tie, copy, 1)) copies.append(copy);
    }
    ties.append(copies);
  }
  return py::dict("digest"_a = verdict.plan.value().Digest(), "sizes"_a = SizesOf(job.sizes),
                  "schedule"_a = v1::Schedule::Kind_Name(plan.model().schedule().kind()),
                  "stages"_a = stages, "layers"_a = layers, "ties"_a = ties,
                  "model"_a = ToJson(plan.model()), "proved"_a = verdict.proved,
                  "assumed"_a = verdict.assumed, "warnings"_a = ToPython(verdict.diagnostics));
}

std::tuple<int64_t, double, std::vector<int64_t>> SimulateStep(const Verdict& verdict) {
  const Simulation simulation = Simulate(verdict.plan.value().plan());
  std::vector<int64_t> peaks(simulation.ranks.size());
  std::ranges::transform(simulation.ranks, peaks.begin(), &Simulation::Rank::peak_bytes);
  return {simulation.issued_time, simulation.Bubble(simulation.issued_time), peaks};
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
      .def("summary", Summary)
      .def("simulate", SimulateStep, ReleaseGil())
      .def(
          "save",
          [](const Verdict& verdict, const std::string& path) {
            WriteMessage(verdict.plan.value().plan(), path);
          },
          ReleaseGil());
  py::class_<Prover>(module, "Prover", py::module_local())
      .def(py::init([] { return std::make_unique<Prover>(VerifyOptions().solver_limit); }))
      .def("find", FindExample);
  module.def("compile", CompileAndVerify, ReleaseGil());
  module.def(
      "load_plan", [](const std::string& path) { return Proved(ReadPlan(path)); }, ReleaseGil());
  module.def("save_model", [](std::string json, const std::string& path) {
    WriteMessage(ParseModel(std::move(json)).model, path);
  });
  module.def("schedule_names", ScheduleNames);
}

}  // namespace ppc::python
