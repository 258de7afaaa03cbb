#include "ppc/compiler/compare.h"

namespace ppc {
namespace {

Comparison Try(ModelFile model, v1::Schedule::Kind kind, const CompileOptions& options) {
  model.model.mutable_schedule()->set_kind(kind);
  const bool had_partition = model.model.has_partition();
  if (kind == v1::Schedule::AUTO) model.model.clear_partition();
  Compilation compiled = Compile(model, options);
  if (compiled.diagnostics.Has(Code::kBadPartition) && model.model.has_partition()) {
    model.model.clear_partition();
    compiled = Compile(model, options);
  }
  Comparison row{std::string(v1::Schedule::Kind_Name(kind))};
  row.own_partition = had_partition && !model.model.has_partition();
  if (!compiled.diagnostics.ok()) {
    row.obstacle = compiled.diagnostics.all()[0].message;
    return row;
  }
  const Plan& plan = *compiled.file.plan;
  row.stages_per_rank =
      static_cast<int>(plan.stages.size()) / static_cast<int>(plan.program(Role::kTrain).size());
  row.simulation = Simulate(plan);
  const auto within = [](int64_t bytes, uint64_t limit) {
    return limit == 0 || static_cast<uint64_t>(bytes) <= limit;
  };
  row.fits = within(row.simulation->PeakBytes(), model.model.cluster().memory_bytes()) &&
             within(row.simulation->PeakActivationBytes(),
                    model.model.schedule().activation_limit_bytes());
  return row;
}

}  // namespace

std::vector<Comparison> CompareSchedules(const ModelFile& model, const CompileOptions& options) {
  std::vector<Comparison> rows;
  for (int kind = v1::Schedule::Kind_MIN; kind <= v1::Schedule::Kind_MAX; ++kind) {
    if (kind == v1::Schedule::AUTO) continue;
    rows.push_back(Try(model, static_cast<v1::Schedule::Kind>(kind), options));
  }
  rows.push_back(Try(model, v1::Schedule::AUTO, options));
  return rows;
}

}  // namespace ppc
