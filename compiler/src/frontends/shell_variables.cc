#include "frontends/shell_variables.h"

#include <fmt/format.h>

#include "ppc/schemas/text.h"

namespace ppc::importer {

std::vector<std::string> AssignedIn(std::string_view text, bool arithmetic) {
  std::vector<std::string> names;
  for (size_t at = 0; at < text.size(); ++at) {
    const size_t start = at;
    while (at < text.size() && IsNameChar(text[at])) ++at;
    if (at == start) continue;
    const std::string_view before = Trimmed(text.substr(0, start));
    const std::string_view after = Trimmed(text.substr(at));
    const std::string_view rest =
        after.substr(std::min(after.size(), after.find_first_not_of("+-*/%&|^<>")));
    const bool steps = before.ends_with("++") || before.ends_with("--") ||
                       after.starts_with("++") || after.starts_with("--");
    if ((arithmetic && steps) || after.starts_with('[') ||
        (rest.starts_with('=') && !rest.starts_with("==")))
      names.emplace_back(text.substr(start, at - start));
  }
  return names;
}

ShellVariables::ShellVariables(const ShellCursor& cursor,
                               const std::map<std::string, std::string>& given, ShellScript& script)
    : cursor_(cursor), given_(given), script_(script) {
  for (const auto& [name, value] : given) variables_[name] = cursor.Literal(value);
}

const ShellText* ShellVariables::Find(const std::string& name) const {
  const auto found = variables_.find(name);
  return found == variables_.end() ? nullptr : &found->second;
}

void ShellVariables::ListUnused() {
  for (const auto& [name, value] : variables_) {
    if (!used_.contains(name)) AppendWords(SplitAtSpaces(value), script_.unused.emplace_back());
  }
}

int ShellVariables::AddDoubt(std::string variable, std::string reason) {
  script_.doubts.push_back({std::move(variable), std::move(reason)});
  return static_cast<int>(script_.doubts.size() - 1);
}

ShellText ShellVariables::Unknown(const std::string& variable, std::string reason) {
  return cursor_.Literal("$" + variable, AddDoubt(variable, std::move(reason)));
}

void ShellVariables::Append(ShellText& text, const ShellText& more) {
  constexpr size_t kMostCopied = 8'000'000;
  copied_ += more.size();
  if (copied_ > kMostCopied) {
    Refuse(cursor_.place(),
           fmt::format("the script's variables expand to more than {} characters",
                       Grouped(kMostCopied)),
           "put the flags in a file of their own");
  }
  text.insert(text.end(), more.begin(), more.end());
}

void ShellVariables::Restore(Saved& saved) {
  for (auto& [name, value] : saved) {
    if (value) {
      variables_[name] = std::move(*value);
    } else {
      variables_.erase(name);
    }
  }
  saved.clear();
}

void ShellVariables::Distrust(const std::string& name, const std::string& cause) {
  ShellText value;
  if (variables_.contains(name)) Append(value, variables_[name]);
  if (value.empty()) value = cursor_.Literal("$" + name);
  const int doubt =
      AddDoubt(name, fmt::format("${} is changed by {}, on line {}", name, cause, cursor_.line()));
  for (ShellChar& each : value) each.doubt = doubt;
  Assign(name, std::move(value));
}

void ShellVariables::Assign(const std::string& name, ShellText value) {
  if (given_.contains(name)) return;
  ShellText& old = variables_[name];
  if (functions_ == 0 && read_in_function_.erase(name) > 0)
    script_.unfollowed.push_back({cursor_.line(), "`$" + name + "`",
                                  "a function above is read with its earlier value (--set)"});
  if (const std::string why = WhyUncertain(name); !why.empty()) {
    const int doubt = AddDoubt(name, why);
    size_t kept = Spell(value).find(Spell(old));
    const size_t certain =
        kept != std::string::npos && Spell(old).find("--") != std::string::npos ? old.size() : 0;
    if (certain == 0 && !old.empty()) {
      value.push_back({.c = ' ', .splits = true, .line = cursor_.line()});
      Append(value, old);
    }
    if (value.empty()) value = cursor_.Literal("$" + name);
    for (size_t i = 0; i < value.size(); ++i) {
      if ((i < kept || i >= kept + certain) && value[i].doubt == 0) value[i].doubt = doubt;
    }
  }
  old = std::move(value);
  used_.erase(name);
}

ShellText ShellVariables::ValueOf(const std::string& name) {
  used_.insert(name);
  const auto found = variables_.find(name);
  if (functions_ > 0 && found != variables_.end()) read_in_function_.insert(name);
  return found != variables_.end()
             ? found->second
             : Unknown(name, fmt::format("${} is not set in the script", name));
}

std::string ShellVariables::WhyUncertain(const std::string& name) {
  if (functions_ > 0) set_in_function_.try_emplace(name, cursor_.line());
  if (const auto found = set_in_function_.find(name); found != set_in_function_.end())
    return fmt::format("${} is set in a function, on line {}", name, found->second);
  if (blocks_.empty() && !after_test_) return "";
  return fmt::format("${} is set {}, on line {}", name,
                     InSubshell() ? "in a subshell" : "under a condition", cursor_.line());
}

void ShellVariables::Open(Block block) {
  blocks_.push_back(body_follows_ && block != Block::kSubshell ? Block::kFunction : block);
  functions_ += blocks_.back() == Block::kFunction ? 1 : 0;
  body_follows_ = false;
}

void ShellVariables::Close() {
  if (blocks_.empty()) return;
  functions_ -= blocks_.back() == Block::kFunction ? 1 : 0;
  blocks_.pop_back();
}

}  // namespace ppc::importer
