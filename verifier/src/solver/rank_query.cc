#include "solver/rank_query.h"

#include <fmt/format.h>

#include <algorithm>

namespace ppc {

RankQuery::RankQuery(const Job& job, int64_t last_step) : job_(job) {
  query_.variables.push_back({"step", {1, last_step}});
  for (const SymbolSpec& symbol : job.symbols) {
    if (symbol.varies == Varies::kByStep) query_.variables.push_back({symbol.name, symbol.range});
  }
}

Expr RankQuery::NewVariable(const std::string& stem, Interval range) {
  if (range.min == range.max) return range.min;
  // No declared name has a `#`.
  query_.variables.push_back({fmt::format("{}#{}", stem, query_.variables.size()), range});
  return Expr::Name(query_.variables.back().name);
}

SymbolicRank RankQuery::At(Expr pp_rank, Expr dp_rank, Expr cp_rank, Expr tp_rank) const {
  const Sizes& sizes = job_.sizes;
  Expr rank = ((pp_rank * sizes.dp + dp_rank) * sizes.cp + cp_rank) * sizes.tp + tp_rank;
  return {std::move(pp_rank), std::move(dp_rank), std::move(cp_rank), std::move(tp_rank),
          std::move(rank)};
}

SymbolicRank RankQuery::AnyRank() { return AnyPeer({}, Group::kWorld); }

SymbolicRank RankQuery::AnyPeer(const SymbolicRank& member, Group group) {
  const Axes axes = AxesOf(group);
  const Sizes& sizes = job_.sizes;
  const auto axis = [&](const Expr& shared, int64_t size, Axes varying) {
    return (axes & varying) == varying ? NewVariable("axis", {0, size - 1}) : shared;
  };
  Expr pp_rank = axis(member.pp_rank, sizes.pp, kPipelineAxis);
  Expr dp_rank = axis(member.dp_rank, sizes.dp, kDataAxis);
  if (group == Group::kExpert)
    dp_rank = dp_rank / sizes.ep * sizes.ep + axis(0, sizes.ep, kExpertAxis);
  Expr cp_rank = axis(member.cp_rank, sizes.cp, kContextAxis);
  Expr tp_rank = axis(member.tp_rank, sizes.tp, kTensorAxis);
  return mentioned_.emplace_back(
      At(std::move(pp_rank), std::move(dp_rank), std::move(cp_rank), std::move(tp_rank)));
}

SymbolicRank RankQuery::RankNumbered(const Expr& rank) const {
  const Sizes& sizes = job_.sizes;
  const auto digit = [&](int64_t stride, int64_t size) {
    return size == 1 ? Expr(0) : rank / stride % size;
  };
  return {rank / (sizes.tp * sizes.cp * sizes.dp), digit(sizes.tp * sizes.cp, sizes.dp),
          digit(sizes.tp, sizes.cp), digit(1, sizes.tp), rank};
}

Expr RankQuery::HasMember(const SymbolicRank& member, Group group, const Expr& rank) const {
  const Axes axes = AxesOf(group);
  const SymbolicRank other = RankNumbered(rank);
  std::vector<Expr> conditions = {LessEqual(0, rank), Less(rank, job_.sizes.world())};
  if ((axes & kContextAxis) == 0) conditions.push_back(Equal(member.cp_rank, other.cp_rank));
  if ((axes & kPipelineAxis) == 0) conditions.push_back(Equal(member.pp_rank, other.pp_rank));
  if ((axes & kDataAxis) == 0) conditions.push_back(Equal(member.dp_rank, other.dp_rank));
  if ((axes & kTensorAxis) == 0) conditions.push_back(Equal(member.tp_rank, other.tp_rank));
  if (group == Group::kExpert)
    conditions.push_back(Equal(member.dp_rank / job_.sizes.ep, other.dp_rank / job_.sizes.ep));
  return AllOf(conditions);
}

Expr RankQuery::On(const Expr& expr, const SymbolicRank& rank) {
  return expr.Rewrite([&](const Expr& use) {
    const std::string& name = use.name();
    if (const SymbolSpec* symbol = job_.FindSymbol(name);
        symbol && symbol->varies == Varies::kByRank) {
      return use.operands().empty() ? Read(*symbol, rank.rank)
                                    : ReadIndexed(*symbol, use.operands()[0]);
    }
    if (name == "rank") return rank.rank;
    if (name == "node") return rank.rank / job_.sizes.devices_per_node;
    if (name == "local_rank") return rank.rank % job_.sizes.devices_per_node;
    if (name == "pp_rank") return rank.pp_rank;
    if (name == "dp_rank") return rank.dp_rank;
    if (name == "cp_rank") return rank.cp_rank;
    return name == "tp_rank" ? rank.tp_rank : use;
  });
}

Expr RankQuery::Read(const SymbolSpec& symbol, const Expr& rank) {
  // The conditions grow with the square of the readings, before the solver's limit applies.
  constexpr size_t kMostConditions = 3000;
  query_.complete = query_.conditions.size() < kMostConditions;
  if (!query_.complete) return 0;
  for (const Reading& reading : readings_) {
    if (reading.symbol == symbol.name && reading.rank.SameAs(rank)) return reading.value;
  }
  Expr value = NewVariable(symbol.name, symbol.range);
  for (const Reading& other : readings_) {
    if (other.symbol != symbol.name || (other.rank.is_number() && rank.is_number())) continue;
    query_.conditions.push_back(Or(NotEqual(other.rank, rank), Equal(other.value, value)));
  }
  readings_.push_back({symbol.name, rank, value});
  return value;
}

Expr RankQuery::ReadIndexed(const SymbolSpec& symbol, const Expr& index) {
  const Expr in_world = And(LessEqual(0, index), Less(index, job_.sizes.world()));
  Expr undefined = Expr(1) / 0;
  if (in_world.is_number() && in_world.number() == 0) return undefined;
  auto known =
      std::ranges::find_if(indices_, [&](const auto& each) { return each.first.SameAs(index); });
  if (known == indices_.end()) {
    const Expr rank = index.is_number() ? index : NewVariable("index", {0, job_.sizes.world() - 1});
    query_.conditions.push_back(Or(Not(And(Defined(index), in_world)), Equal(rank, index)));
    mentioned_.push_back(RankNumbered(rank));
    known = indices_.insert(indices_.end(), {index, rank});
  }
  const Expr rank = known->second;
  // The variable is always in the world, so it equals the index just where the index is too.
  return Select(Equal(rank, index), Read(symbol, rank), undefined);
}

void RankQuery::Assume(const SymbolicRank& rank) {
  for (const Assumption& assumption : job_.assumptions) {
    if (!assumption.for_collectives || !query_.complete) continue;
    Expr condition = On(assumption.condition, rank);
    query_.conditions.push_back(std::move(condition));
  }
}

void RankQuery::AssumeOnAllMentioned() {
  // Leaving out the other ranks can only add examples, so it never proves too much. It loses
  // something only where an assumption links ranks in a chain; small worlds get every link.
  constexpr int64_t kSmallWorld = 32;
  bool chained = false;
  for (const Assumption& assumption : job_.assumptions) {
    assumption.condition.ForEach([&](const Expr& part) {
      chained |= part.kind() == Expr::Kind::kOnRank && !part.operands()[0].is_number();
    });
  }
  for (const SymbolicRank& rank : std::vector(mentioned_)) Assume(rank);
  if (!chained || job_.sizes.world() > kSmallWorld) return;
  for (int64_t rank = 0; rank < job_.sizes.world(); ++rank) Assume(RankNumbered(rank));
}

Query RankQuery::With(const Expr& fault) const {
  Query query = query_;
  query.conditions.push_back(fault);
  return query;
}

RankQuery::RankValues RankQuery::RankValuesOf(const Values& example) const {
  RankValues values;
  const Lookup lookup = LookupIn(example);
  for (const Reading& reading : readings_) {
    values[{reading.symbol, *Evaluate(reading.rank, lookup)}] = *Evaluate(reading.value, lookup);
  }
  return values;
}

Lookup RankQuery::LookupOn(int64_t rank, const Values& example, const RankValues& rank_values,
                           int64_t donor) const {
  return [this, rank, donor, &example, &rank_values](
             const std::string& name, std::optional<int64_t> index) -> std::optional<int64_t> {
    if (const auto position = job_.sizes.PositionValue(name, rank)) return position;
    if (const auto shared = example.find(name); shared != example.end()) return shared->second;
    const int64_t holder = index.value_or(rank);
    if (holder < 0 || holder >= job_.sizes.world()) return std::nullopt;
    auto found = rank_values.find({name, holder});
    if (found == rank_values.end()) found = rank_values.find({name, donor});
    return found == rank_values.end() ? job_.FindSymbol(name)->range.min : found->second;
  };
}

}  // namespace ppc
