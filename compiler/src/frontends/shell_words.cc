#include "frontends/shell_words.h"

#include <fmt/format.h>

#include "frontends/shell_conditions.h"

namespace ppc::importer::shell {
namespace {

constexpr ShellChar kKeepsWord = {.c = '\0', .quoted = true};

bool IsList(const Part& part) {
  return part.kind == Part::Kind::kVariable &&
         (IsAmong(part.name, {"@", "*"}) || IsAmong(PlainText(part.index), {"@", "*"}));
}

ShellText Unquoted(ShellText text) {
  for (ShellChar& each : text) each.quoted = false;
  return text;
}

ShellText AsOneWord(ShellText text) {
  std::erase_if(text, [](ShellChar each) { return each.c == '\0'; });
  for (ShellChar& each : text) each.splits = false;
  return text;
}

void Append(ShellText& text, std::span<const ShellChar> more) {
  text.insert(text.end(), more.begin(), more.end());
}

// As in node{1..4} or {a,b}.
bool HasBraceList(const Word& word) {
  const std::string text = BareText(word);
  const size_t open = text.find('{');
  const size_t list = std::min(text.find(',', open), text.find("..", open));
  return text.find('}', list) != std::string::npos;
}

}  // namespace

std::string BareText(const Word& word) {
  std::string text;
  for (const Part& part : word) text += part.quoted ? "" : Spell(part.text);
  return text;
}

int DoubtOfCount(const ShellWords& fields) {
  for (const ShellText& field : fields) {
    if (&field == &fields.back() && Variables::IsFurtherArguments(field)) break;
    if (std::ranges::all_of(field,
                            [](ShellChar each) { return each.doubt != 0 && !each.quoted; }) &&
        !field.empty())
      return field[0].doubt;
  }
  return 0;
}

ShellWords Expander::Fields(std::span<const Word> words) {
  ShellWords fields;
  for (const Word& word : words) {
    bool in_word = false;
    ShellText text = Expand(word);
    if (HasBraceList(word)) {
      text = variables_.Placeholder(
          "${...}",
          {.kind = HoldsFlags(text) ? Doubt::Kind::kAnything : Doubt::Kind::kValue,
           .reason = fmt::format("ppc does not expand the braces on line {}", variables_.at.line)});
    }
    for (const ShellChar& each : text) {
      if (!each.splits && !in_word) fields.emplace_back();
      in_word = !each.splits;
      if (in_word && each.c != '\0') fields.back().push_back(each);
    }
  }
  return fields;
}

ShellText Expander::Joined(const Word& word) { return AsOneWord(Expand(word)); }

ShellText Expander::Separators() {
  return variables_.IsSet("IFS") ? variables_.Find("IFS")->items[0] : Written(" \t\n", {});
}

ShellText Expander::Expand(const Word& word) {
  const ShellText separators = Separators();
  const int separators_doubt = DoubtOf(separators);
  const std::string splitting = Spell(separators);
  ShellText text;
  for (const Part& part : word) {
    ShellText value = part.kind == Part::Kind::kText       ? part.text
                      : part.kind == Part::Kind::kVariable ? ExpandVariable(part)
                      : part.kind == Part::Kind::kOutput
                          ? Unquoted(output_of_(part.commands))
                          : Calculate(Joined(part.operand), variables_, script_.doubts);
    variables_.Spend(value.size() + 1);
    for (ShellChar& each : value) {
      each.quoted = part.quoted || (part.kind != Part::Kind::kText && each.quoted);
      if (each.line == 0) std::tie(each.file, each.line) = std::pair(part.at.file, part.at.line);
      if (part.kind == Part::Kind::kText) continue;
      if (!each.quoted && !each.opaque) {
        const bool separates = splitting.find(each.c) != std::string::npos;
        each.splits |= separators_doubt == 0 ? separates : IsSpace(each);
        if (separates && !each.splits && each.doubt == 0) each.doubt = separators_doubt;
      }
      if (each.doubt == 0) each.doubt = part.at.doubt;  // in text for `eval` that may not be there
    }
    if (part.quoted && (!IsList(part) || part.prefix == '#')) text.push_back(kKeepsWord);
    for (const ShellChar& each : value) {
      // Unlike spaces, two other separators have an empty word between them.
      if (each.splits && !IsSpace(each) && (text.empty() || !IsSpace(text.back())))
        text.push_back(kKeepsWord);
      text.push_back(each);
    }
  }
  return text;
}

void Expander::AssumeNoFurtherArguments() {
  script_.assumed.insert(variables_.IsGiven("1")
                             ? "the script gets no arguments but those given with --set"
                             : "the script gets no arguments (--set @=\"...\")");
}

ShellText Expander::NotWorkedOut(const Part& part, const ShellText& from) {
  Doubt doubt = script_.doubts[script_.doubts.Union(from)];
  if (doubt.reason.empty())
    doubt.reason =
        fmt::format("ppc does not work out the `${{{}...}}` on line {}", part.name, part.at.line);
  if (HoldsFlags(from) || (doubt.kind == Doubt::Kind::kBranch && part.operation[0] == '/'))
    doubt.kind = Doubt::Kind::kAnything;
  if (doubt.kind == Doubt::Kind::kBranch) doubt.kind = Doubt::Kind::kValue;
  return variables_.Placeholder("$" + part.name, std::move(doubt));
}

ShellText Expander::ExpandVariable(const Part& part) {
  std::string name = part.name == "*" ? "@" : part.name;
  if (part.prefix == '!') {
    const ShellText target = variables_.Value(name);
    if (IsList(part) || !part.index.empty() || DoubtOf(target) != 0 ||
        (!IsName(Spell(target)) && !ParseInteger(Spell(target)))) {
      ShellText unknown = Written("--", part.at);  // It may be any variable.
      Append(unknown, target);
      return NotWorkedOut(part, unknown);
    }
    name = Spell(target);
  }
  read.insert(name);
  if (name == "#" || (part.prefix == '#' && IsList(part))) return CountOf(name == "#" ? "@" : name);
  ShellText value = IsList(part) ? ExpandList(part, name) : Unquoted(Scalar(part, name));
  if (part.prefix == '#')
    return DoubtOf(value) == 0 ? Written(std::to_string(value.size()), part.at)
                               : Calculate(value, variables_, script_.doubts);
  if (part.operation.empty() || (IsList(part) && part.operation == ":")) return value;
  if (part.operation.find_first_of("-=?+") != std::string::npos)
    return Default(part, name, std::move(value));
  return IsList(part) ? NotWorkedOut(part, value) : Edit(part, value);
}

ShellText Expander::CountOf(const std::string& name) {
  const Variable variable = variables_.Get(name);
  size_t count = variable.items.size();
  int doubt = variable.is_array ? variable.order : DoubtOfCount(variable.items);
  if (count > 0 && Variables::IsFurtherArguments(variable.items.back())) {
    --count;
    doubt = script_.doubts.Union(doubt, DoubtOfCount(variable.items));
    if (in_loop_test || variables_.IsGiven("1")) {
      AssumeNoFurtherArguments();
    } else {
      doubt = DoubtOf(variable.items.back());
    }
  }
  if (doubt == 0) return Written(std::to_string(count), variables_.at);
  Doubt why = script_.doubts[doubt];
  why.kind = Doubt::Kind::kValue;
  return variables_.Placeholder("$#", std::move(why));
}

// The start and the length of ${NAME:start:length}, where the first item has the number `first`.
std::optional<std::pair<size_t, size_t>> Expander::Range(const Part& part, size_t size,
                                                         int64_t first) {
  const auto number = [&](const Word& word) {
    return ParseInteger(Spell(Calculate(Joined(word), variables_, script_.doubts))).value_or(-1);
  };
  const int64_t start = number(part.operand);
  const int64_t length = part.second ? number(*part.second) : INT64_MAX;
  if (start < first || length < 0) return std::nullopt;
  const size_t from = std::min<size_t>(start - first, size);
  return std::pair(from, std::min<size_t>(length, size - from));
}

ShellText Expander::ExpandList(const Part& part, const std::string& name) {
  const Variable variable = variables_.Get(name);
  std::span<const ShellText> items = variable.items;
  const bool is_open = !items.empty() && Variables::IsFurtherArguments(items.back());
  if (is_open && in_loop_test) {
    AssumeNoFurtherArguments();
    items = items.first(items.size() - 1);
  }
  if (part.operation == ":") {
    const auto range = Range(part, items.size(), name == "@" ? 1 : 0);
    if (!range || variable.order != 0 || (is_open && part.second))
      return NotWorkedOut(part, JoinWithSpaces(items));
    items = is_open && range->second == 0 ? std::span(variable.items).last(1)
                                          : items.subspan(range->first, range->second);
  }
  const bool is_one_word = part.quoted && (part.name == "*" || PlainText(part.index) == "*");
  ShellText text;
  if (is_one_word) text.push_back(kKeepsWord);
  ShellText joint = is_one_word ? Separators() : ShellText{{.c = ' ', .splits = true}};
  joint.resize(std::min<size_t>(joint.size(), 1));
  for (const ShellText& item : items) {
    if (&item != items.data()) Append(text, joint);
    if (part.quoted) text.push_back(kKeepsWord);
    Append(text, Unquoted(item));
  }
  return text;
}

std::optional<size_t> Expander::IndexIn(const Variable& array, const ShellText& index) {
  if (array.order != 0 || DoubtOf(index) != 0) return std::nullopt;
  if (array.has_keys) return std::ranges::find(array.keys, Spell(index)) - array.keys.begin();
  const auto number = ParseInteger(Spell(Calculate(index, variables_, script_.doubts)));
  const int64_t size = std::ssize(array.items);
  if (!number || *number < -size || *number > size) return std::nullopt;
  return *number < 0 ? *number + size : *number;
}

ShellText Expander::Scalar(const Part& part, const std::string& name) {
  if (part.index.empty() || variables_.Find(name) == nullptr) {
    ShellText value = variables_.Value(name);
    if (!in_loop_test || !ParseInteger(name) || !IsEmpty(value, script_.doubts).tests_absence)
      return value;
    AssumeNoFurtherArguments();
    return {};
  }
  const Variable array = variables_.Get(name);
  ShellText index = Joined(part.index);
  if (const auto at = IndexIn(array, index))
    return *at < array.items.size() ? array.items[*at] : ShellText();
  if (!array.has_keys) index = Calculate(index, variables_, script_.doubts);
  if (array.order != 0) index.push_back({.c = ' ', .doubt = array.order});
  // Whatever the index is, an item is there.
  Doubt doubt = script_.doubts[script_.doubts.Union(index)];
  if (doubt.reason.empty()) doubt.reason = fmt::format("${} has no item {}", name, Spell(index));
  doubt.kind = HoldsFlags(JoinWithSpaces(array.items)) || array.order != 0 ? Doubt::Kind::kAnything
                                                                           : Doubt::Kind::kValue;
  return variables_.Placeholder("$" + name, std::move(doubt));
}

ShellText Expander::Default(const Part& part, const std::string& name, ShellText value) {
  ShellDoubts& doubts = script_.doubts;
  const char operation = part.operation.back();
  if (operation == '?') return value;
  Truth absent = IsEmpty(AsOneWord(value), doubts);
  const bool is_set = IsName(name)
                          ? variables_.IsSet(name)
                          : ParseInteger(name).value_or(1) <= std::ssize(variables_.Get("@").items);
  if (absent.tests_absence) {
    // After an undecided branch, the variable to give is that of its condition.
    if (!part.operand.empty()) script_.defaulted.merge(doubts[absent.doubt].variables);
    if (part.operand.empty() && operation != '+') return value;
    absent = {true};
  } else if (part.operation[0] != ':' && absent.Is(true) && is_set) {
    absent = {false};
  }
  if (operation == '+') value.clear();
  if (absent.Is(operation == '+')) return value;
  ShellText operand = Expand(part.operand);
  if (absent.doubt != 0) {
    operand = JoinWithSpaces(doubts.Merge(SplitAtSpaces(value), SplitAtSpaces(Joined(part.operand)),
                                          name, absent.doubt));
  }
  if (operation == '=') variables_.Assign(name, AsOneWord(operand));
  return operand;
}

ShellText Expander::Edit(const Part& part, const ShellText& value) {
  const std::string& operation = part.operation;
  const size_t size = value.size();
  const auto slice = [&](size_t from, size_t to) {
    return ShellText(value.begin() + from, value.begin() + to);
  };
  const ShellText pattern = operation == ":" ? ShellText() : Joined(part.operand);
  const ShellText with = part.second && operation != ":" ? Joined(*part.second) : ShellText();
  const ShellText all = JoinWithSpaces(ShellWords{value, pattern, with});
  if (DoubtOf(all) != 0 || operation == "other" || Matches({}, pattern, script_.doubts).doubt != 0)
    return NotWorkedOut(part, all);
  if (operation == ":") {
    const auto range = Range(part, size, 0);
    return range ? slice(range->first, range->first + range->second) : NotWorkedOut(part, all);
  }
  ShellText edited;
  if (operation == "^^" || operation == ",,") {
    for (ShellChar each : value) {
      const auto letter = static_cast<unsigned char>(each.c);
      each.c = static_cast<char>(operation == "^^" ? std::toupper(letter) : std::tolower(letter));
      edited.push_back(each);
    }
    return pattern.empty() ? edited : NotWorkedOut(part, all);
  }
  const bool is_glob = Spell(pattern).find_first_of("*?[\\") != std::string::npos;
  const auto matches = [&](size_t from, size_t to) {
    if (!is_glob && to - from != pattern.size()) return false;
    variables_.Spend((to - from) / 8 + 1);
    return Matches(slice(from, to), pattern, script_.doubts).value;
  };
  if (operation == "/" || operation == "//") {
    for (size_t at = 0; at < size;) {
      size_t end = is_glob ? size : std::min(size, at + pattern.size());
      while (end > at && !matches(at, end)) --end;
      Append(edited, end > at ? with : slice(at, at + 1));
      variables_.Spend(with.size());
      if (end > at && operation == "/") return Append(edited, slice(end, size)), edited;
      at = std::max(end, at + 1);
    }
    return edited;
  }
  for (size_t step = 0; step <= size; ++step) {
    const size_t length = operation.size() == 2 ? size - step : step;  // the longest, or shortest
    if (operation.back() == '#' && matches(0, length)) {
      edited = with;
      return Append(edited, slice(length, size)), edited;
    }
    if (operation.back() == '%' && matches(size - length, size)) {
      edited = slice(0, size - length);
      return Append(edited, with), edited;
    }
  }
  return value;
}

}  // namespace ppc::importer::shell
