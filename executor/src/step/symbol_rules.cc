#include "step/symbol_rules.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "ppc/schemas/text.h"
#include "step/shared_values.h"

namespace ppc::runtime {
namespace {

using Names = std::set<std::string>;

void AddNames(const Tuple& tuple, Names& names) {
  for (const TensorType& type : tuple) {
    for (const Expr& size : type.shape) names.merge(size.Names());
  }
}

// An assumption matters if it constrains a name in use, directly or through other assumptions.
SymbolRules Close(const Job& job, Names used, bool Assumption::* applies) {
  const auto is_used = [&](const std::string& name) { return used.contains(name); };
  const auto is_declared = [&](const std::string& name) { return job.FindSymbol(name) != nullptr; };
  SymbolRules rules;
  for (bool grew = true; std::exchange(grew, false);) {
    for (const Assumption& assumption : job.assumptions) {
      if (!(assumption.*applies) || std::ranges::count(rules.assumptions, &assumption) > 0)
        continue;
      Names names = assumption.condition.Names();
      if (std::ranges::none_of(names, is_used) && std::ranges::any_of(names, is_declared)) continue;
      rules.assumptions.push_back(&assumption);
      used.merge(names);
      grew = true;
    }
  }
  for (int i = 0; i < std::ssize(job.symbols); ++i) {
    if (is_used(job.symbols[i].name)) rules.needed.push_back(i);
  }
  return rules;
}

std::string KnownValues(const Expr& condition, const Lookup& values) {
  std::string text;
  for (const std::string& name : condition.Names()) {
    if (const std::optional<int64_t> value = values(name, std::nullopt)) {
      text += fmt::format("{} {} = {}", text.empty() ? ", where" : ",", name, *value);
    }
  }
  return text;
}

std::map<std::string, Expr> Unbounded(const Job& job) {
  std::map<std::string, Expr> found;
  Box whole = {{"b", {1, std::max(job.sizes.micro, job.sizes.eval_micro)}}};
  for (const SymbolSpec& symbol : job.symbols) whole[symbol.name] = symbol.range;
  const auto add = [&](const std::string& name, const Expr& expr) {
    if (!Bound(expr, whole).always_defined) found.try_emplace(name, expr);
  };
  const auto add_tuple = [&](const Tuple& tuple) {
    std::vector<std::string> types;
    for (const TensorType& type : tuple) types.push_back(type.ToString());
    add("the size in bytes of " + JoinWords(types, "and"), SlotBytes(tuple));
  };
  add_tuple(job.data);
  for (const LayerSpec& layer : job.layers) {
    add_tuple(layer.inputs);
    add_tuple(layer.outputs);
    for (const LimitSpec& limit : layer.limits) {
      add("the limit " + Quoted(limit.condition.ToString()), limit.condition);
    }
  }
  return found;
}

}  // namespace

SymbolRules SymbolRules::ForLayers(const Job& job) {
  Names used{"b"};
  AddNames(job.data, used);
  for (const LayerSpec& layer : job.layers) {
    AddNames(layer.inputs, used);
    AddNames(layer.outputs, used);
  }
  std::map<std::string, Expr> unbounded;
  if (job.HasOpenSymbols()) unbounded = Unbounded(job);
  for (const auto& [name, expr] : unbounded) used.merge(expr.Names());
  SymbolRules rules = Close(job, std::move(used), &Assumption::for_layers);
  rules.unbounded = std::move(unbounded);
  return rules;
}

SymbolRules SymbolRules::ForCollectives(const Job& job, Phase phase) {
  Names used;
  for (const CollectiveSpec& collective : job.collectives) {
    if (collective.phase != phase) continue;
    for (const Expr& expr : collective.Expressions()) used.merge(expr.Names());
  }
  // With no epilogue, no declared symbol reaches the collectives.
  if (!job.NeedsEpilogue(phase)) used.clear();
  return Close(job, std::move(used), &Assumption::for_collectives);
}

int SymbolIndex(const Job& job, const std::string& name) {
  if (const SymbolSpec* symbol = job.FindSymbol(name)) return symbol - job.symbols.data();
  throw Error(Code::kBadInput, fmt::format("the model declares no symbol {}", Quoted(name)),
              "correct the name, or add it to the model's `symbols`");
}

int64_t CheckedValue(const SymbolSpec& symbol, std::optional<int64_t> value, const Where& where) {
  if (!value) {
    throw Error(Code::kBadInput,
                fmt::format("the symbol {} has no value {}", Quoted(symbol.name), where()),
                "state it in the `symbols` of the microbatch or of the step's options");
  }
  if (*value < symbol.range.min || *value > symbol.range.max) {
    throw Error(
        Code::kBadInput,
        fmt::format("{} is {} {}, but the plan was proved only from {} to {}", Quoted(symbol.name),
                    *value, where(), symbol.range.min, symbol.range.max),
        "keep the data within the range, or widen it and compile again");
  }
  return *value;
}

void CheckAssumptions(const SymbolRules& rules, const Lookup& values, const Where& where) {
  for (const Assumption* assumption : rules.assumptions) {
    const std::optional<int64_t> holds = Evaluate(assumption->condition, values);
    if (holds.value_or(0) != 0) continue;
    throw Error(Code::kBadInput,
                fmt::format("the assumption {} {} {}{}", Quoted(assumption->text),
                            holds ? "is false" : "has no value", where(),
                            KnownValues(assumption->condition, values)),
                "make the data keep it, or drop the assumption and compile again");
  }
}

void CheckNoOverflow(const SymbolRules& rules, const Lookup& values, const Where& where) {
  for (const auto& [name, expr] : rules.unbounded) {
    if (Evaluate(expr, values)) continue;
    throw Error(Code::kBadInput,
                fmt::format("{} overflows 64 bits {}{}", name, where(), KnownValues(expr, values)),
                "make the microbatch smaller");
  }
}

std::optional<int64_t> Unanimous(const at::Tensor& gathered, int64_t field,
                                 std::span<const int> ranks, const Where& what, bool real) {
  const SharedValues all(gathered);
  const int64_t fields = gathered.size(1) / 2;
  const auto show = [&](int64_t value) {
    return real ? fmt::to_string(std::bit_cast<double>(value)) : fmt::to_string(value);
  };
  std::optional<int64_t> agreed;
  int first = 0;
  for (int i = 0; i < std::ssize(ranks); ++i) {
    const std::optional<int64_t> value = all.Get(i * fields + field);
    if (!value || value == agreed) continue;
    if (agreed) {
      throw Error(Code::kBadInput,
                  fmt::format("ranks disagree on {}: rank {} has {}, but rank {} has {}", what(),
                              ranks[first], show(*agreed), ranks[i], show(*value)),
                  "give them the same; ranks of one replica must see the same batches");
    }
    agreed = value;
    first = i;
  }
  return agreed;
}

}  // namespace ppc::runtime
