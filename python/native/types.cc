// The parts of a plan, as read-only objects.
#include "bindings.h"

namespace ppc::python {
namespace {

// Operations have the names of SymPy's classes, where it has one.
const char* NameOf(Expr::Kind kind) {
  using enum Expr::Kind;
  static const std::map<Expr::Kind, const char*> kNames = {{kNumber, "Integer"},
                                                           {kName, "Symbol"},
                                                           {kNegate, "Negate"},
                                                           {kNot, "Not"},
                                                           {kAdd, "Add"},
                                                           {kSubtract, "Subtract"},
                                                           {kMultiply, "Mul"},
                                                           {kDivide, "FloorDiv"},
                                                           {kModulo, "Mod"},
                                                           {kCeilDivide, "CeilDiv"},
                                                           {kMin, "Min"},
                                                           {kMax, "Max"},
                                                           {kEqual, "Equality"},
                                                           {kNotEqual, "Unequality"},
                                                           {kLess, "StrictLessThan"},
                                                           {kLessEqual, "LessThan"},
                                                           {kGreater, "StrictGreaterThan"},
                                                           {kGreaterEqual, "GreaterThan"},
                                                           {kAnd, "And"},
                                                           {kOr, "Or"},
                                                           {kSelect, "Select"}};
  return kNames.at(kind);
}

template <typename Part>
py::class_<Part> Bind(py::module_& module, const char* name) {
  return {module, name, py::module_local()};
}

}  // namespace

void BindTypes(py::module_& module) {
  Bind<Expr>(module, "Expr")
      .def("__str__", &Expr::ToString)
      .def_property_readonly("kind", [](const Expr& of) { return NameOf(of.kind()); })
      .def_property_readonly("operands", [](const Expr& of) {
        return std::vector(of.operands().begin(), of.operands().end());
      });
  Bind<TensorType>(module, "TensorType")
      .def_readonly("name", &TensorType::name)
      .def_property_readonly("dtype", [](const TensorType& of) { return DtypeName(of.dtype); })
      .def_readonly("shape", &TensorType::shape)
      .def_readonly("requires_grad", &TensorType::requires_grad);
  Bind<LayerSpec>(module, "Layer")
      .def_readonly("inputs", &LayerSpec::inputs)
      .def_readonly("outputs", &LayerSpec::outputs)
      .def_readonly("reads", &LayerSpec::reads)
      .def_readonly("recompute", &LayerSpec::recompute);
  Bind<v1::Stage>(module, "Stage")
      .def_property_readonly("first_layer", &v1::Stage::first_layer)
      .def_property_readonly("layer_count", &v1::Stage::layer_count)
      .def_property_readonly("rank", &v1::Stage::rank);
  Bind<Sizes>(module, "Sizes")
      .def_property_readonly("world", &Sizes::world)
      .def_readonly("pipeline", &Sizes::pp)
      .def_readonly("data", &Sizes::dp)
      .def_readonly("tensor", &Sizes::tp)
      .def_readonly("expert", &Sizes::ep)
      .def_readonly("zero", &Sizes::zero)
      .def_readonly("shard", &Sizes::shard)
      .def_readonly("micro", &Sizes::micro)
      .def_readonly("eval_micro", &Sizes::eval_micro)
      .def_readonly("accumulation", &Sizes::accumulation);
  Bind<Feed>(module, "Feed")
      .def_readonly("samples", &Feed::samples)
      .def("rows",
           [](const Feed& of) {
             std::vector<std::pair<int64_t, int64_t>> ranges;
             for (const Interval range : of.Rows()) ranges.emplace_back(range.min, range.max);
             return ranges;
           })
      .def_readonly("exact_shares", &Feed::exact_shares)
      .def_property_readonly("drops",
                             [](const Feed& of) { return of.last_batch == Feed::LastBatch::kDrop; })
      .def_property_readonly("pads",
                             [](const Feed& of) { return of.last_batch == Feed::LastBatch::kPad; });
  Bind<SymbolSpec>(module, "Symbol")
      .def_readonly("name", &SymbolSpec::name)
      .def_property_readonly("min", [](const SymbolSpec& of) { return of.range.min; })
      .def_property_readonly("max", [](const SymbolSpec& of) { return of.range.max; })
      .def_readonly("typical", &SymbolSpec::typical)
      .def_property_readonly(
          "by_microbatch", [](const SymbolSpec& of) { return of.varies == Varies::kByMicrobatch; });
  Bind<Job>(module, "Job")
      .def("layers_communicate",
           [](const Job& of) {
             return std::ranges::any_of(
                 of.layers, [](const LayerSpec& layer) { return !layer.collectives.empty(); });
           })
      .def_readonly("symbols", &Job::symbols)
      .def_readonly("sizes", &Job::sizes)
      .def_readonly("data", &Job::data)
      .def("layer_assumptions",
           [](const Job& of) {
             std::vector<std::string> conditions;
             for (const Assumption& each : of.assumptions) {
               if (each.for_layers) conditions.push_back(each.condition.ToString());
             }
             return conditions;
           })
      .def_readonly("train", &Job::train)
      .def_readonly("eval", &Job::eval);
}

}  // namespace ppc::python
