#include "value_picker.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace ppc {
namespace {

// Halves one range at a time, and backs out of a box where interval bounds rule a condition out.
class Search {
 public:
  // Seed 0 prefers large values.
  Search(std::vector<Expr> conditions, uint64_t seed)
      : conditions_(std::move(conditions)), largest_(seed == 0), random_(seed) {}

  // Shrinks the box to a point where all conditions hold.
  bool Solve(Box& box) {
    const std::set<std::string> constrained = AllOf(conditions_).Names();
    for (auto& [name, range] : box) {
      while (!constrained.contains(name) && range.min < range.max) range = Half(range, TakeUpper());
    }
    return Narrow(box, box.begin());
  }

 private:
  static Interval Half(Interval range, bool upper) {
    const int64_t middle = std::midpoint(range.min, range.max);
    return upper ? Interval{middle + 1, range.max} : Interval{range.min, middle};
  }

  bool TakeUpper() { return largest_ || random_() % 2 == 0; }

  bool Narrow(Box& box, Box::iterator next) {
    const auto fails = [&](const Expr& condition) { return Bound(condition, box).NeverTrue(); };
    if (--budget_ < 0 || std::ranges::any_of(conditions_, fails)) return false;
    while (next != box.end() && next->second.min == next->second.max) ++next;
    if (next == box.end()) return HoldsAt(box);
    const Interval whole = next->second;
    const bool upper = TakeUpper();
    for (const bool half : {upper, !upper}) {
      next->second = Half(whole, half);
      if (Narrow(box, next)) return true;
    }
    next->second = whole;
    return false;
  }

  bool HoldsAt(const Box& point) const {
    const Lookup values = [&](const std::string& name, std::optional<int64_t>) {
      return point.contains(name) ? std::optional(point.at(name).min) : std::nullopt;
    };
    return Evaluate(AllOf(conditions_), values).value_or(0) != 0;
  }

  std::vector<Expr> conditions_;
  bool largest_;
  std::mt19937_64 random_;
  int64_t budget_ = 2'000'000;
};

std::string NameOnRank(const std::string& name, int64_t rank) {
  return fmt::format("{}@{}", name, rank);
}

// name[rank], in terms of the names that each rank's value has in the search.
Expr ValueOnRank(const std::string& name, const Expr& rank, Interval ranks) {
  if (rank.is_number()) return Expr::Name(NameOnRank(name, rank.number()));
  if (ranks.min == ranks.max) return Expr::Name(NameOnRank(name, ranks.min));
  const int64_t middle = std::midpoint(ranks.min, ranks.max);
  return Select(LessEqual(rank, middle), ValueOnRank(name, rank, {ranks.min, middle}),
                ValueOnRank(name, rank, {middle + 1, ranks.max}));
}

}  // namespace

ValuePicker::ValuePicker(const Job& job, Phase phase, int64_t step)
    : job_(job),
      rows_(job.feed(phase).Rows()),
      rows_are_shared_(job.LayersSpanReplicas(phase)),
      step_(step),
      point_{{"b", rows_.front()}} {
  for (const SymbolSpec& symbol : job.symbols) {
    if (symbol.varies != Varies::kByRank) point_[symbol.name] = symbol.CostedRange();
    for (int64_t rank = 0; symbol.varies == Varies::kByRank && rank < job.sizes.world(); ++rank) {
      point_[NameOnRank(symbol.name, rank)] = symbol.range;
    }
  }
  std::vector<Expr> conditions = LayerConditions();
  std::ranges::copy(CollectiveConditions(), std::back_inserter(conditions));
  if (!Search(std::move(conditions), step - 1).Solve(point_)) {
    throw Error(Code::kRunFailed,
                fmt::format("found no symbol values for step {} that meet the assumptions", step),
                "narrow the symbols' ranges, or rehearse fewer steps");
  }
}

std::vector<Expr> ValuePicker::LayerConditions() const {
  std::vector<Expr> conditions;
  for (const Assumption& assumption : job_.assumptions) {
    if (assumption.for_layers) conditions.push_back(assumption.condition);
  }
  return conditions;
}

std::vector<Expr> ValuePicker::CollectiveConditions() const {
  const int64_t world = job_.sizes.world();
  std::vector<Expr> conditions;
  for (const Assumption& assumption : job_.assumptions) {
    for (int64_t rank = 0; !assumption.for_layers && rank < world; ++rank) {
      conditions.push_back(assumption.condition.Rewrite([&](const Expr& name) -> Expr {
        if (name.name() == "step") return step_;
        if (const auto position = job_.sizes.PositionValue(name.name(), rank)) return *position;
        if (job_.FindSymbol(name.name())->varies != Varies::kByRank) return Expr::Name(name.name());
        const bool indexed = name.kind() == Expr::Kind::kOnRank;
        return ValueOnRank(name.name(), indexed ? name.operands()[0] : Expr(rank), {0, world - 1});
      }));
    }
  }
  return conditions;
}

ValuePicker::Values ValuePicker::OnRank(int64_t rank) const {
  Values values;
  for (const SymbolSpec& symbol : job_.symbols) {
    if (symbol.varies == Varies::kByMicrobatch) continue;
    const bool own = symbol.varies == Varies::kByRank;
    values[symbol.name] = point_.at(own ? NameOnRank(symbol.name, rank) : symbol.name).min;
  }
  return values;
}

ValuePicker::Values ValuePicker::InMicrobatch(int64_t replica, int64_t microbatch) const {
  const int64_t serial = ((step_ - 1) * job_.sizes.accumulation + microbatch);
  Box box{{"b", rows_[serial % std::ssize(rows_)]}};
  if (rows_are_shared_ && replica > 0) {
    const int64_t rows = InMicrobatch(0, microbatch).at("b");
    box["b"] = {rows, rows};
  }
  for (const SymbolSpec& symbol : job_.symbols) {
    if (symbol.varies == Varies::kByStep) box[symbol.name] = point_.at(symbol.name);
    if (symbol.varies == Varies::kByMicrobatch) box[symbol.name] = symbol.CostedRange();
  }
  // These rows may not go with the step's symbols, but the step's own solution does.
  if (!Search(LayerConditions(), serial * (replica + 1)).Solve(box)) box = point_;
  Values values{{"b", box.at("b").min}};
  for (const SymbolSpec& symbol : job_.symbols) {
    if (symbol.varies == Varies::kByMicrobatch) values[symbol.name] = box.at(symbol.name).min;
  }
  return values;
}

}  // namespace ppc
