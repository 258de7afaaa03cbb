// Diagnostics and the parts of a plan, as python/ppc/_base/records.py reads them.
#include <algorithm>

#include "calls.h"
#include "ppc/schemas/files.h"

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

template <typename Range, typename Convert>
Json ListOf(const Range& range, const Convert& convert) {
  Json list = Json::array();
  for (const auto& each : range) list.push_back(convert(each));
  return list;
}

Json OfExpression(const Expr& expr) {
  return {{"text", expr.ToString()},
          {"kind", NameOf(expr.kind())},
          {"operands", ListOf(expr.operands(), OfExpression)}};
}

Json OfType(const TensorType& type) {
  return {{"name", type.name},
          {"dtype", DtypeName(type.dtype)},
          {"shape", ListOf(type.shape, OfExpression)},
          {"requires_grad", type.requires_grad}};
}

Json OfLayer(const LayerSpec& layer) {
  return {{"inputs", ListOf(layer.inputs, OfType)},
          {"outputs", ListOf(layer.outputs, OfType)},
          {"reads", layer.reads},
          {"recompute", layer.recompute},
          {"repeat", layer.repeat}};
}

Json OfStage(const v1::Stage& stage) {
  return {{"first_layer", stage.first_layer()},
          {"layer_count", stage.layer_count()},
          {"rank", stage.rank()}};
}

Json OfSizes(const Sizes& sizes) {
  return {{"world", sizes.world()},
          {"pipeline", sizes.pp},
          {"data", sizes.dp},
          {"tensor", sizes.tp},
          {"expert", sizes.ep},
          {"zero", sizes.zero},
          {"shard", sizes.shard},
          {"micro", sizes.micro},
          {"eval_micro", sizes.eval_micro},
          {"accumulation", sizes.accumulation}};
}

Json OfFeed(const Feed& feed) {
  return {{"samples", feed.samples},
          {"rows", ListOf(feed.Rows(), [](Interval rows) { return Json{rows.min, rows.max}; })},
          {"exact_shares", feed.exact_shares},
          {"drops", feed.last_batch == Feed::LastBatch::kDrop},
          {"pads", feed.last_batch == Feed::LastBatch::kPad}};
}

Json OfSymbol(const SymbolSpec& symbol) {
  return {{"name", symbol.name},
          {"min", symbol.range.min},
          {"max", symbol.range.max},
          {"typical", symbol.typical ? Json(*symbol.typical) : Json()},
          {"by_microbatch", symbol.varies == Varies::kByMicrobatch}};
}

Json OfJob(const Job& job) {
  Json conditions = Json::array();
  for (const Assumption& each : job.assumptions) {
    if (each.for_layers) conditions.push_back(each.condition.ToString());
  }
  const auto communicates = [](const LayerSpec& layer) { return !layer.collectives.empty(); };
  return {{"symbols", ListOf(job.symbols, OfSymbol)},
          {"sizes", OfSizes(job.sizes)},
          {"data", ListOf(job.data, OfType)},
          {"train", OfFeed(job.train)},
          {"eval", job.eval ? OfFeed(*job.eval) : Json()},
          {"layers_communicate", std::ranges::any_of(job.layers, communicates)},
          {"layer_assumptions", conditions}};
}

Json CopiesHolding(const Job& job, const TieSpec& tie) {
  Json copies = Json::array();
  for (int copy = 0; copy < job.copy_count(); ++copy) {
    if (job.Holds(tie, copy, 1)) copies.push_back(copy);
  }
  return copies;
}

Json OfLocation(const Location& at) {
  return {{"label", at.label}, {"file", at.file}, {"line", at.line}, {"column", at.column}};
}

Json OfDiagnostic(const Diagnostic& diagnostic) {
  return {{"code", CodeName(diagnostic.code)},
          {"message", diagnostic.message},
          {"help", diagnostic.help},
          {"locations", ListOf(diagnostic.locations, OfLocation)},
          {"notes", diagnostic.notes},
          {"witness", diagnostic.witness},
          {"severity", diagnostic.severity == Severity::kError ? "error" : "warning"}};
}

}  // namespace

// A message may quote a file's bytes, which need not be UTF-8.
std::string Dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json Record(const Diagnostics& diagnostics) { return ListOf(diagnostics.all(), OfDiagnostic); }

Json Record(const Verdict& verdict) {
  const Job& job = verdict.plan.value().job();
  return {{"proved", verdict.proved},
          {"assumed", verdict.assumed},
          {"estimated", verdict.estimated},
          {"warnings", Record(verdict.diagnostics)},
          {"digest", verdict.plan->Digest()},
          {"model_json", Encode(verdict.judged->model, Encoding::kJson)},
          {"job", OfJob(job)},
          {"stages", ListOf(verdict.judged->stages, OfStage)},
          {"layers", ListOf(job.layers, OfLayer)},
          {"ties", ListOf(job.ties, [&](const TieSpec& tie) { return CopiesHolding(job, tie); })}};
}

}  // namespace ppc::python
