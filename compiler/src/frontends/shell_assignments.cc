// Assignments, and the builtins that declare variables.
#include <fmt/format.h>

#include "frontends/shell_reader.h"
#include "ppc/schemas/text.h"

namespace ppc::importer::shell {

void Reader::Assign(const Assignment& assignment) {
  const std::string& name = assignment.name;
  if (scope_.exports_all) scope_.exported.insert(name);
  std::set<std::string> outer = std::exchange(expander_.read, {});
  const Variable* old = variables_.Find(name);
  if (scope_.constants.contains(name)) {
    // Bash keeps the value, and may skip the commands after this one.
    variables_.Distrust(name, {.kind = Doubt::Kind::kAnything,
                               .reason = fmt::format("${} is read-only, but line {} assigns it",
                                                     name, variables_.at.line)});
  } else if (assignment.is_array || !assignment.elements[0].index.empty()) {
    AssignItems(assignment);
  } else if (old != nullptr && old->items.size() > 1 && old->order == 0) {
    Assignment first = assignment;  // An array's name alone stands for its first item.
    first.elements[0].index = {{.text = Written("0", variables_.at)}};
    AssignItems(first);
  } else {
    AssignScalar(assignment);
  }
  copied_.merge(expander_.read);
  copied_.erase(name);
  expander_.read = std::move(outer);
}

void Reader::AssignScalar(const Assignment& assignment) {
  const std::string& name = assignment.name;
  ShellText value = expander_.Joined(assignment.elements[0].value);
  const bool is_integer = scope_.integers.contains(name);
  if (assignment.appends) {
    ShellText whole = variables_.Value(name);
    if (is_integer || IsPlaceholder(whole)) whole.push_back({.c = is_integer ? '+' : ' '});
    value.insert(value.begin(), whole.begin(), whole.end());
  }
  if (is_integer) value = Calculate(value, variables_, doubts_);
  // A given variable that the script only adds flags to keeps those flags.
  if (!assignment.appends && !expander_.read.contains(name)) replaced_.insert(name);
  if (variables_.IsGiven(name) && !replaced_.contains(name) && HoldsFlags(value))
    variables_.Put(name, {{value}});
  variables_.Assign(name, std::move(value));
}

void Reader::AssignItems(const Assignment& assignment) {
  const std::string& name = assignment.name;
  const Variable* old = variables_.Find(name);
  Variable array{.has_keys = old != nullptr && old->has_keys};
  if (assignment.appends || (!assignment.is_array && old != nullptr)) array = variables_.Get(name);
  if (!array.is_array && variables_.IsGiven(name) && !array.items.empty())
    array.items = SplitAtSpaces(array.items[0]);
  array.is_array = true;
  const auto lose_order = [&](int doubt) {
    if (array.order != 0) return;
    array.order = doubts_.Union(
        doubt, doubts_.Add({.reason = fmt::format("ppc does not know the order of ${}", name)}));
  };
  for (const Assignment::Element& element : assignment.elements) {
    if (element.index.empty()) {
      const ShellWords fields = expander_.Fields({&element.value, 1});
      array.items.insert(array.items.end(), fields.begin(), fields.end());
      if (DoubtOfCount(fields) != 0 ||
          BareText(element.value).find_first_of("{*?") != std::string::npos)
        lose_order(DoubtOfCount(fields));
      if (array.has_keys) array.keys.resize(array.items.size());
      continue;
    }
    const ShellText index = expander_.Joined(element.index);
    const ShellText value = expander_.Joined(element.value);
    const std::optional<size_t> at = expander_.IndexIn(array, index);
    if (!at) {
      // Any item may be the one that is replaced.
      lose_order(doubts_.Union(index));
      array.items = doubts_.Merge(array.items, {}, name, array.order);
    }
    if (at.value_or(array.items.size()) == array.items.size()) {
      array.items.push_back(value);
      if (array.has_keys) array.keys.push_back(Spell(index));
      continue;
    }
    ShellText& item = array.items[*at];
    if (assignment.is_array || !assignment.appends) item.clear();
    item.insert(item.end(), value.begin(), value.end());
  }
  if (!assignment.appends && !expander_.read.contains(name)) replaced_.insert(name);
  if (!variables_.IsGiven(name) || !replaced_.contains(name))
    variables_.Put(name, std::move(array));
}

void Reader::Declare(const Command& command) {
  const ShellWords words = expander_.Fields(command.words);
  const std::string builtin = Spell(words[0]);
  std::string options;
  std::vector<Assignment> assignments;
  for (const ShellText& word : std::span(words).subspan(1)) {
    const auto equals = std::ranges::find(word, '=', &ShellChar::c);
    const std::string name = Spell({word.begin(), equals});
    if (name.starts_with('-')) {
      options += name;
    } else if (!IsName(name) || DoubtOf({word.begin(), equals}) != 0) {
      NoteUnread(Quoted(builtin + " " + Spell(word)), false, {});
    } else if (equals == word.end()) {
      assignments.push_back({.name = name});
    } else {
      const Word value = {{.quoted = true, .text = {equals + 1, word.end()}}};
      assignments.push_back({.name = name, .elements = {{.value = value}}});
    }
  }
  const auto has = [&](std::string_view any) {
    return options.find_first_of(any) != std::string::npos;
  };
  if (has("fFp")) return;
  assignments.insert(assignments.end(), command.assignments.begin(), command.assignments.end());
  const auto function = std::find_if(scope_.frames.rbegin(), scope_.frames.rend(),
                                     [](const Frame& frame) { return frame.is_function; });
  const size_t frame = scope_.frames.rend() - function;
  const bool is_local = !IsAmong(builtin, {"export", "readonly"}) && !has("g") && frame > 0;
  // Bash expands all the values before it assigns any, so in `export A=1 B=$A` B gets the old A.
  Saved assigned;
  for (const Assignment& assignment : assignments) {
    const std::string& name = assignment.name;
    const bool is_bare = !assignment.is_array && assignment.elements.empty();
    if (is_local) Save(name, scope_.frames[frame - 1].locals);
    Saved old;
    Save(name, old);
    if (builtin == "export" && has("n")) {
      scope_.exported.erase(name);
    } else if (builtin == "export" || has("x")) {
      Export(name, is_bare);
    } else if (has("nlu")) {
      Refuse(script_.Place(command.at),
             fmt::format("ppc does not follow `{} {}`", builtin, options),
             "assign plainly, or put the flags in a file of their own");
    }
    if (has("i")) scope_.integers.insert(name);
    if (has("A") || (is_bare && (is_local || (has("a") && variables_.Find(name) == nullptr))))
      variables_.Assign(name, Variable{.is_array = true, .has_keys = has("A")});
    if (!is_bare) Assign(assignment);
    if (!is_local && condition_ == 0 && (builtin == "readonly" || has("r")))
      scope_.constants.insert(name);
    if (is_bare && assigned.contains(name)) continue;
    assigned.erase(name);
    Save(name, assigned);
    Restore(old);
  }
  Restore(assigned);
}

// With a value, the merge of the branches already puts the variable in doubt.
void Reader::Export(const std::string& name, bool is_bare) {
  const bool is_new = scope_.exported.insert(name).second;
  if (condition_ == 0) scope_.maybe_exported.erase(name);
  if (condition_ != 0 && is_new && is_bare) scope_.maybe_exported.insert(name);
}

void Reader::Save(const std::string& name, Saved& saved) {
  const auto found = variables_.state.variables.find(name);
  saved.try_emplace(name, found == variables_.state.variables.end() ? nullptr : found->second);
}

void Reader::Restore(const Saved& saved) {
  for (const auto& [name, variable] : saved) {
    variables_.state.variables[name] = variable;
    if (variable == nullptr) variables_.state.variables.erase(name);
  }
}

}  // namespace ppc::importer::shell
