// What ScriptFlags does with text in doubt: it asks for it, or says what it assumed.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "frontends/megatron_flags.h"
#include "frontends/script_flags.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

// As against a switch, after which a word can only be another flag.
bool TakesValue(std::string_view flag) {
  return IsAmong(
             flag.substr(flag.rfind('-') + 1),
             {"addr",     "dir",    "endpoint", "entity",  "file",     "fraction",  "id",
              "interval", "iters",  "length",   "load",    "lr",       "mins",      "model",
              "name",     "nnodes", "node",     "nodes",   "path",     "paths",     "port",
              "project",  "rank",   "samples",  "save",    "seed",     "size",      "split",
              "std",      "tokens", "type",     "workers", "config",   "hostfile",  "checkpoint",
              "gpus",     "layers", "heads",    "decay",   "restarts", "embeddings"}) &&
         !flag.starts_with("no-") && !flag.starts_with("use-") && !flag.ends_with("async-save") &&
         !flag.starts_with("ckpt-fully-parallel-") && flag != "exit-on-missing-checkpoint";
}

std::vector<std::string> WithDollars(const std::set<std::string>& variables) {
  std::vector<std::string> spelled;
  spelled.reserve(variables.size());
  for (const std::string& name : variables) spelled.push_back("$" + name);
  return spelled;
}

}  // namespace

const ScriptFlags::Flag* ScriptFlags::Certain(const std::string& name, size_t needed) {
  const auto found = flags_.find(name);
  if (found == flags_.end()) return nullptr;
  Flag& flag = found->second;
  flag.read = true;
  flag.needed = std::max(flag.needed, needed);
  int doubt = script_.doubts.Union(flag.name);
  for (size_t i = 0; i < std::min(needed, flag.values.size()); ++i)
    doubt = script_.doubts.Union(doubt, script_.doubts.Union(flag.values[i]));
  flag.spared |= doubt != 0;
  if (doubt != 0) AskFor(Where(name), "is not known without running the script", doubt);
  RequireOneCommand(name, flag);
  return &flag;
}

void ScriptFlags::Spare(const std::string& name) {
  if (const auto found = flags_.find(name); found != flags_.end()) found->second.spared = true;
}

void ScriptFlags::RequireOneCommand(const std::string& name, const Flag& flag) const {
  const Location where = Where(name);
  const auto refuse = [&](std::string message) {
    std::set<std::string> variables;
    for (const Training& training : trainings_)
      variables.merge(script_.doubts[training.condition].variables);
    Refuse(where, std::move(message),
           variables.empty()
               ? "keep only the command to check, or fix the variable that differs with --set"
               : fmt::format("choose the command with {}, or keep only the one to check",
                             SetOptions(variables)));
  };
  if (flag.conflict)
    refuse(fmt::format("{} has another value in the command on line {}", where.label,
                       flag.conflict->line));
  for (int command = 1; flag.command > 0 && command <= std::ssize(trainings_); ++command) {
    if (flag.commands.contains(command)) continue;
    refuse(fmt::format(
        "{} is missing from the command on line {}, and ppc cannot tell which command is the job",
        where.label, trainings_[command - 1].at.line));
  }
}

bool ScriptFlags::IsValue(const Stray& stray) const {
  return !stray.after.empty() && (TakesValue(stray.after) || flags_.at(stray.after).needed > 0);
}

void ScriptFlags::RequireNoHiddenFlags() {
  for (const auto& [name, flag] : flags_) {
    // As in --$MODE: the name is in doubt, and not only whether the flag is there.
    const auto unknown = std::ranges::find_if(
        flag.name, [&](ShellChar each) { return each.opaque || each.doubt != flag.name[0].doubt; });
    if (unknown != flag.name.end() && !IsOfSlurm(name))
      AskFor(Where(name), "may be any flag", unknown->doubt);
  }
  const bool has_sizes = std::ranges::any_of(
      flags_, [](const auto& each) { return MentionsTraining(each.second.name); });
  int all = 0;
  for (const Stray& stray : strays_) {
    if (!has_sizes && !IsValue(stray)) all = script_.doubts.Union(all, DoubtOf(stray.word));
  }
  if (all != 0)
    AskFor({.file = script_.files[0], .label = "the training's flags"}, "are not known", all);
  for (const Stray& stray : strays_) {
    const auto anything = std::ranges::find_if(stray.word, [&](ShellChar each) {
      return script_.doubts.KindOf(each.doubt) == Doubt::Kind::kAnything ||
             (each.opaque && stray.word[0].c == '-');
    });
    if (anything == stray.word.end() || IsValue(stray)) continue;
    AskFor(script_.Place(stray.word[0], Quoted(Spell(stray.word))), "may hold further flags",
           anything->doubt);
  }
}

// One error names all the variables that the flags need, so that one more run is enough.
void ScriptFlags::AskFor(const Location& where, const std::string& fault, int doubt) const {
  const Doubt why = script_.doubts[doubt];
  std::set<std::string> others;
  const auto add = [&](const ShellText& text, Doubt::Kind least) {
    for (int last = 0; const ShellChar& each : text) {
      if (std::exchange(last, each.doubt) != each.doubt &&
          script_.doubts.KindOf(each.doubt) >= least)
        others.merge(script_.doubts[each.doubt].variables);
    }
  };
  for (const auto& [name, flag] : flags_) {
    if (flag.spared || IsOfSlurm(name) || IsHarmlessFlag(name) ||
        ClassOfFlag(name).kind == FlagKind::kUnpriced)
      continue;
    add(flag.name, Doubt::Kind::kBranch);
    if (flag.values.empty()) continue;
    const bool may_be_stray =
        IsPlaceholder(flag.values[0]) && !TakesValue(name) && flag.needed == 0;
    add(flag.values[0], may_be_stray ? Doubt::Kind::kValue : Doubt::Kind::kBranch);
  }
  for (const Stray& stray : strays_) {
    if (!IsValue(stray)) add(stray.word, Doubt::Kind::kAnything);
  }
  for (const std::string& name : why.variables) others.erase(name);
  std::string message = fmt::format("{} {}: {}", where.label, fault, why.reason);
  if (!others.empty())
    message += fmt::format("; other flags need {}", JoinWords(WithDollars(others), "and"));
  std::vector<std::string> remedies;
  if (why.variables.empty()) remedies.emplace_back("write the value in its place");
  others.insert(why.variables.begin(), why.variables.end());
  if (!others.empty()) remedies.push_back("give " + SetOptions(others));
  if (others.size() > 1 && why.reason.find("argument") != std::string::npos)
    remedies.emplace_back("or give all the script's arguments with --set @=\"...\"");
  if (!why.remedy.empty()) remedies.push_back("or " + why.remedy);
  Refuse(where, std::move(message), fmt::format("{}", fmt::join(remedies, "; ")));
}

void ScriptFlags::ListDoubts(Importer& importer) const {
  for (const auto& [label, where] : script_.unread)
    importer.NotModelled(where, "it is not read, and no flag that matters depends on it");
  std::set<std::string> empty;
  for (const Stray& stray : strays_) {
    if (!IsValue(stray) && script_.doubts.KindOf(DoubtOf(stray.word)) == Doubt::Kind::kUnset)
      empty.insert(Quoted(Spell(stray.word)));
  }
  if (!empty.empty()) {
    importer.Assume(fmt::format("there are no further flags in {}, as in a plain run (--set)",
                                JoinWords(std::vector(empty.begin(), empty.end()), "or")));
  }
  if (!script_.defaulted.empty()) {
    importer.Assume(fmt::format("the script's defaults hold for {} (--set)",
                                JoinWords(WithDollars(script_.defaulted), "and")));
  }
  for (const std::string& assumption : script_.assumed) importer.Assume(assumption);
}

}  // namespace ppc::importer
