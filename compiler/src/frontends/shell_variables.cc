#include "frontends/shell_variables.h"

#include <fmt/format.h>

#include "frontends/shell_slurm.h"
#include "ppc/schemas/text.h"

namespace ppc::importer::shell {
namespace {

constexpr int64_t kMostArguments = 999;

bool IsArgument(const std::string& name) { return name == "@" || ParseInteger(name); }

}  // namespace

Variables::Variables(const std::map<std::string, std::string>& given, ShellScript& script)
    : given_(given), script_(script) {
  for (const auto& [name, value] : given) {
    if (IsName(name)) {
      Put(name, {{Written(value, {})}});
    } else if (name != "@" && (ParseInteger(name).value_or(0) < 1 || name[0] == '0' ||
                               *ParseInteger(name) > kMostArguments)) {
      Refuse({}, fmt::format("--set is given the name {}, which no variable has", Quoted(name)),
             "give a name without `$`, an argument's number, or @ for all the arguments");
    }
  }
  GiveArguments();
}

void Variables::GiveArguments() {
  Variable arguments{.is_array = true};
  const auto all = given_.find("@");
  if (all != given_.end()) arguments.items = SplitAtSpaces(Written(all->second, {}));
  for (const auto& [name, value] : given_) {
    const int64_t number = ParseInteger(name).value_or(0);
    while (std::ssize(arguments.items) < number)
      arguments.items.push_back(Unset(std::to_string(arguments.items.size() + 1), 0).items[0]);
    if (number > 0) arguments.items[number - 1] = Written(value, {});
  }
  if (all == given_.end()) arguments.items.push_back(Unset("@", 0).items[0]);
  Put("@", std::move(arguments));
}

bool Variables::IsFurtherArguments(const ShellText& item) {
  return IsPlaceholder(item) && Spell(item) == "$@";
}

void Variables::Spend(size_t work) {
  constexpr size_t kMostWork = 12'000'000;
  work_ += work;
  if (work_ <= kMostWork) return;
  Refuse(script_.Place(at),
         fmt::format("the script's variables, loops and calls expand to more than {} characters",
                     Grouped(kMostWork)),
         "put the flags in a file of their own");
}

const Variable* Variables::Find(const std::string& name) const {
  const auto found = state.variables.find(name);
  return found == state.variables.end() ? nullptr : found->second.get();
}

bool Variables::IsSet(const std::string& name) const {
  return Find(name) != nullptr && !Find(name)->items.empty();
}

Variable Variables::Unset(const std::string& name, int unread) {
  if (name == "IFS") return {{Written(" \t\n", at)}};
  Doubt doubt{Doubt::Kind::kUnset, {name}, fmt::format("${} is not set in the script", name)};
  if (IsArgument(name)) {
    doubt.reason = fmt::format("${} comes from the script's arguments", name);
  } else if (in_slurm && IsAlwaysSetBySlurm(name)) {
    doubt = {Doubt::Kind::kValue, {name}, fmt::format("Slurm sets ${} at the start", name)};
  } else if (IsAmong(name, {"PWD", "HOME", "USER", "HOSTNAME", "RANDOM", "BASH_SOURCE"})) {
    doubt.kind = Doubt::Kind::kValue;
  } else if (unread != 0) {
    doubt = script_.doubts[unread];
    doubt.variables.insert(name);
  }
  return {{Placeholder("$" + name, std::move(doubt))}};
}

Variable Variables::Get(const std::string& name) {
  const Variable* found = Find(name);
  if (found == nullptr) return Unset(name, state.unread);
  for (const ShellText& item : found->items) Spend(item.size() + 1);
  return *found;
}

ShellText Variables::Value(const std::string& name) {
  const int64_t number = ParseInteger(name).value_or(0);
  if (number == 0 && !IsName(name)) {  // such as $0 or $?
    return Placeholder("$" + name, {.kind = Doubt::Kind::kValue,
                                    .reason = fmt::format("${} is only known in a run", name)});
  }
  const Variable variable = Get(number > 0 ? "@" : name);
  const ShellWords& items = variable.items;
  if (variable.order != 0) {
    Doubt doubt = script_.doubts[variable.order];
    doubt.kind = Doubt::Kind::kAnything;
    return Placeholder("$" + name, std::move(doubt));
  }
  const bool is_open = number > 0 && !items.empty() && IsFurtherArguments(items.back());
  if (is_open && number >= std::ssize(items)) return Unset(name, 0).items[0];
  const int64_t index = std::max<int64_t>(0, number - 1);
  return index < std::ssize(items) ? items[index] : ShellText();
}

void Variables::Put(const std::string& name, Variable variable) {
  state.variables[name] = std::make_shared<const Variable>(std::move(variable));
}

void Variables::Assign(const std::string& name, Variable variable) {
  if (name == "@" || !IsGiven(name)) Put(name, std::move(variable));
}

void Variables::Assign(const std::string& name, ShellText value) {
  // After TP=$3 or TP=$(...), the variable to ask for is TP.
  const bool is_one_value = !HoldsFlags(value) && std::ranges::none_of(value, IsSpace);
  int before = 0;
  int after = 0;
  for (ShellChar& each : value) {
    if (each.doubt != before && is_one_value && each.opaque) {
      before = each.doubt;
      Doubt doubt = script_.doubts[before];
      if (doubt.variables.size() <= 1 && std::ranges::all_of(doubt.variables, IsArgument))
        doubt.variables = {name};
      after = script_.doubts.Add(std::move(doubt));
    }
    if (each.doubt == before) each.doubt = after;
  }
  Assign(name, Variable{{std::move(value)}});
}

void Variables::Distrust(const std::string& name, Doubt why) {
  Variable variable = Find(name) == nullptr ? Variable{{{}}} : Get(name);
  why.variables.insert(name);
  const ShellText more = Placeholder("$" + name, why);
  why.kind = Doubt::Kind::kBranch;
  const int doubt = script_.doubts.Add(std::move(why));
  bool may_hold_flags = false;
  for (ShellText& item : variable.items) {
    may_hold_flags |= HoldsFlags(item);
    for (ShellChar& each : item) each.doubt = doubt;
  }
  if (variable.is_array) {
    variable.order = doubt;
    variable.items.push_back(more);
    variable.keys.resize(variable.has_keys ? variable.items.size() : 0);
  } else {
    ShellText& text = variable.items[0];
    text = may_hold_flags ? JoinWithSpaces(ShellWords{text, more}) : more;
  }
  Assign(name, std::move(variable));
}

void Variables::DistrustAll(const Doubt& why) {
  state.unread = script_.doubts.Add(why);
  for (const auto& [name, variable] : State(state).variables) {
    if (name != "@" && name != "IFS" && !IsNote(name) && !name.starts_with("SLURM_"))
      Distrust(name, why);
  }
}

Variable Variables::Merge(const Variable& first, const Variable& second, const std::string& name,
                          int condition) {
  ShellDoubts& doubts = script_.doubts;
  for (const Variable* each : {&first, &second}) {
    for (const ShellText& item : each->items) Spend(item.size() + 1);
  }
  if (!first.is_array && !second.is_array) {
    if (std::ranges::equal(first.items, second.items, Same)) return first;
    if (IsNote(name)) {
      Doubt why = doubts[condition];
      why.kind = Doubt::Kind::kAnything;
      why.reason = fmt::format("it is written under a condition{}{}",
                               why.reason.empty() ? "" : ", and ", why.reason);
      return {{Placeholder("$(...)", std::move(why))}};
    }
    const ShellText text = JoinWithSpaces(doubts.Merge(
        SplitAtSpaces(first.items[0]), SplitAtSpaces(second.items[0]), name, condition));
    // The alternatives of a path or a name can double with each branch, and nothing needs them.
    constexpr size_t kLongest = 200;
    if (text.size() <= kLongest || DoubtOf(text) == 0 || HoldsFlags(text)) return {{text}};
    Doubt why = doubts[DoubtOf(text)];
    why.kind = Doubt::Kind::kValue;
    for (const ShellText& word : SplitAtSpaces(text)) {
      if (IsPlaceholder(word) && doubts.KindOf(doubts.Union(word)) != Doubt::Kind::kValue)
        why.kind = Doubt::Kind::kAnything;
    }
    return {{Placeholder("$" + name, std::move(why))}};
  }
  Variable merged{.items = doubts.Merge(first.items, second.items, name, condition),
                  .is_array = true,
                  .has_keys = first.has_keys || second.has_keys,
                  .order = doubts.Union(first.order, second.order)};
  merged.keys = first.keys;
  if (first.keys != second.keys || merged.items.size() != first.items.size() ||
      merged.items.size() != second.items.size()) {
    merged.order = DoubtOf(doubts.Merge({Written("1", at)}, {}, name, condition)[0]);
    merged.keys.resize(merged.has_keys ? merged.items.size() : 0);
  }
  return merged;
}

void Variables::Resume(Paths paths) {
  State& other = paths.state;
  if (!other.live) return;
  if (!state.live) {
    state = std::move(other);
    return;
  }
  Spend(state.variables.size() + other.variables.size());
  for (const auto& [name, variable] : state.variables) {
    if (!other.variables.contains(name))
      other.variables[name] = std::make_shared<const Variable>(Unset(name, other.unread));
  }
  for (const auto& [name, theirs] : other.variables) {
    if (Find(name) != theirs.get()) Put(name, Merge(*theirs, Get(name), name, paths.condition));
  }
  state.unread = script_.doubts.Union(state.unread, other.unread);
}

void Variables::Leave(Paths& paths, int condition) {
  if (!state.live) return;
  const int all = script_.doubts.Union(paths.condition, condition);
  Resume({std::move(paths.state), all});
  paths = {state, all};
  state.live = false;
}

size_t Variables::CountDoubted() const {
  return std::ranges::count_if(state.variables, [](const auto& each) {
    return each.second->order != 0 ||
           std::ranges::any_of(each.second->items,
                               [](const ShellText& item) { return DoubtOf(item) != 0; });
  });
}

}  // namespace ppc::importer::shell
