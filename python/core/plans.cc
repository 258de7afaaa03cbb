// The calls that compile, prove and simulate.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "calls.h"
#include "held.h"
#include "ppc/compiler/devices.h"
#include "ppc/compiler/simulate.h"
#include "ppc/driver/driver.h"
#include "ppc/schemas/shard_dimension.h"
#include "ppc/schemas/text.h"

namespace ppc::python {
namespace {

template <typename Object, typename... Arguments>
uintptr_t Hold(Arguments&&... arguments) {
  return std::bit_cast<uintptr_t>(
      new Held(std::in_place_type<Object>, std::forward<Arguments>(arguments)...));
}

Held* HeldAt(const Json& given) { return std::bit_cast<Held*>(given.at("held").get<uintptr_t>()); }

Json Release(const Json& given) {
  delete HeldAt(given);
  return {};
}

const Plan& PlanOf(const Json& given) {
  return std::get<Verdict>(*HeldAt(given)).plan.value().plan();
}

// As bytes, since a file's name need not be UTF-8.
std::string PathOf(const Json& given) {
  const auto bytes = given.at("path").get<std::vector<unsigned char>>();
  return {bytes.begin(), bytes.end()};
}

// Python's integers have no limit, and the JSON library would round or wrap one.
int64_t Integer(const Json& number) {
  const bool wraps = number.is_number_unsigned() &&
                     number.get<uint64_t>() > uint64_t{std::numeric_limits<int64_t>::max()};
  if (number.is_number_integer() && !wraps) return number.get<int64_t>();
  throw Error(Code::kBadInput, fmt::format("{} is not an integer of 64 bits", number.dump()),
              "give smaller, whole sizes");
}

Json Proved(Verdict verdict) {
  if (!verdict.plan) throw Error(std::move(verdict.diagnostics));
  Json record = Record(verdict);
  record["held"] = Hold<Verdict>(std::move(verdict));
  return record;
}

ModelFile ModelOf(const Json& given) {
  return ParseModel(given.at("model").get<std::string>(), given.at("name").get<std::string>());
}

Json CompileModel(const Json& given) {
  return Proved(CompileAndVerify(ModelOf(given), {.effort = given.at("effort")}));
}

Json LoadPlan(const Json& given) { return Proved(Verify(ReadPlan(PathOf(given)))); }

Json SavePlan(const Json& given) {
  WritePlan(PlanOf(given), PathOf(given));
  return {};
}

Json SaveModel(const Json& given) {
  WriteMessage(ParseModel(given.at("model").get<std::string>()).model, PathOf(given));
  return {};
}

Json SimulateStep(const Json& given) {
  const Simulation simulation = Simulate(PlanOf(given));
  std::vector<int64_t> peaks(simulation.ranks.size());
  std::ranges::transform(simulation.ranks, peaks.begin(), &Simulation::Rank::peak_bytes);
  return {simulation.issued_time, simulation.Bubble(simulation.issued_time), peaks,
          simulation.shares.Named()};
}

Json NewKinds(const Json& given) { return Hold<ModelFile>(ModelOf(given)); }

// Neighbouring layers that are alike: their kind's index, a name, their number, and `recompute`.
using Run = std::tuple<int, std::string, uint32_t, bool>;

// What a search needs to know of a plan that nothing has proved. Parsing takes longer than all the
// rest, so `kinds` has each kind of layer once, and serves many calls.
Json SimulateRuns(const Json& given) {
  const auto& kinds = std::get<ModelFile>(*HeldAt(given));
  ModelFile file = kinds;
  file.model.clear_layers();
  for (const auto& [kind, name, count, recompute] : given.at("runs").get<std::vector<Run>>()) {
    v1::Layer& layer = *file.model.add_layers() = kinds.model.layers().at(kind);
    layer.set_name(name);
    layer.set_repeat(count);
    layer.set_recompute(recompute);
  }
  const std::string schedule = given.at("schedule");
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

Json KnownDevices(const Json&) {
  Json records = Json::array();
  for (const Device& device : Devices()) {
    records.push_back({{"name", device.name},
                       {"memory_gib", device.memory_gib},
                       {"half_tflops", device.half_tflops},
                       {"single_tflops", device.single_tflops},
                       {"share_of_peak", device.share_of_peak},
                       {"memory_bytes_per_second", device.MemoryBytesPerSecond()}});
  }
  return records;
}

Json LinksOf(const Json& given) {
  const std::string name = given.at("device");
  const auto devices = Devices();
  const auto device = std::ranges::find(devices, name, &Device::name);
  if (device == devices.end()) throw std::out_of_range("no such device: " + name);
  return Encode(device->Links(Integer(given.at("devices_per_node")), given.at("internode_gbps")),
                Encoding::kJson);
}

Json UsableBytes(const Json& given) {
  Device device{};
  device.memory_gib = given.at("memory_gib");
  return device.UsableBytes();
}

Json ScheduleNames(const Json&) {
  Json names = Json::array();
  for (int kind = v1::Schedule::Kind_MIN; kind <= v1::Schedule::Kind_MAX; ++kind)
    names.push_back(v1::Schedule::Kind_Name(static_cast<v1::Schedule::Kind>(kind)));
  return names;
}

Json ShardedDimension(const Json& given) {
  const auto dimension = LeastPaddedDimension(given.at("shape").get<std::vector<int64_t>>(),
                                              Integer(given.at("shards")));
  return dimension ? Json(*dimension) : Json();
}

Expr Parsed(const std::string& text) {
  SyntaxError error;
  if (const std::optional<Expr> expr = ParseExpression(text, error)) return *expr;
  throw Error(Code::kUndecided,
              fmt::format("cannot reason about {}: {}", Quoted(text), error.message),
              "simplify how the layer computes its sizes, or narrow the ranges of the dimensions");
}

Json NewProver(const Json&) { return Hold<Prover>(VerifyOptions().solver_limit); }

// The smallest values for which all conditions hold, or null if there are none.
Json FindExample(const Json& given) {
  Query query;
  for (const Json& range : given.at("ranges"))
    query.variables.push_back({range.at(0), {Integer(range.at(1)), Integer(range.at(2))}});
  for (const Json& text : given.at("conditions")) query.conditions.push_back(Parsed(text));
  const Answer answer = std::get<Prover>(*HeldAt(given)).Solve(query);
  if (answer.kind == Answer::Kind::kImpossible) return {};
  if (answer.kind == Answer::Kind::kExample) return answer.example;
  throw Error(Code::kUndecided,
              fmt::format("the solver could not decide whether {} can hold",
                          Quoted(AllOf(query.conditions).ToString())),
              "narrow the ranges of the dimensions");
}

}  // namespace

Calls PlanCalls() {
  return {{"release", Release},
          {"compile", CompileModel},
          {"load_plan", LoadPlan},
          {"save_plan", SavePlan},
          {"save_model", SaveModel},
          {"simulate", SimulateStep},
          {"new_kinds", NewKinds},
          {"simulate_runs", SimulateRuns},
          {"devices", KnownDevices},
          {"links", LinksOf},
          {"usable_bytes", UsableBytes},
          {"schedule_names", ScheduleNames},
          {"sharded_dimension", ShardedDimension},
          {"new_prover", NewProver},
          {"find", FindExample}};
}

}  // namespace ppc::python
