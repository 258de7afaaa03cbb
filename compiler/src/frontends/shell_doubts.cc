#include "frontends/shell_doubts.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace ppc::importer {
namespace {

// Each flag with its values. The first group has the words before any flag.
struct FlagGroups {
  explicit FlagGroups(std::span<const ShellText> words) {
    for (const ShellText& word : words) {
      if (IsFlag(word)) {
        const std::string text = Spell(word);
        names.push_back(text.substr(0, text.find_first_of("= ")));
        places[names.back()].push_back(groups.size());
        groups.emplace_back();
      }
      groups.back().push_back(word);
    }
  }

  // The last value of a flag wins, so one that is repeated is never shared.
  bool Shares(size_t group, const FlagGroups& other) const {
    const auto theirs = other.places.find(names[group]);
    return theirs != other.places.end() && theirs->second.size() == 1 &&
           places.at(names[group]).size() == 1 &&
           std::ranges::equal(groups[group], other.groups[theirs->second[0]], Same);
  }

  std::vector<ShellWords> groups = {{}};
  std::vector<std::string> names = {""};
  std::map<std::string, std::vector<size_t>> places;
};

}  // namespace

std::string SetOptions(const std::set<std::string>& variables) {
  return fmt::format("--set {}=VALUE", fmt::join(variables, "=VALUE --set "));
}

int ShellDoubts::Add(Doubt doubt) {
  const auto [found, is_new] = numbers_.try_emplace(doubt, static_cast<int>(doubts_.size()));
  if (is_new) doubts_.push_back(std::move(doubt));
  return found->second;
}

int ShellDoubts::Union(int first, int second) {
  if (first == 0 || second == 0 || first == second) return std::max(first, second);
  constexpr size_t kMostVariables = 64;
  Doubt both = doubts_[first];
  const Doubt& other = doubts_[second];
  both.kind = std::max(both.kind, other.kind);
  if (both.reason.empty()) both.reason = other.reason;
  if (both.remedy.empty()) both.remedy = other.remedy;
  if (both.variables.size() < kMostVariables)
    both.variables.insert(other.variables.begin(), other.variables.end());
  return Add(std::move(both));
}

int ShellDoubts::Union(std::span<const ShellChar> text) {
  int all = 0;
  for (int last = 0; const ShellChar& each : text) {
    if (each.doubt != last) all = Union(all, each.doubt);
    last = each.doubt;
  }
  return all;
}

Truth ShellDoubts::Both(Truth first, Truth second) {
  if (first.Is(false) || second.Is(false)) return {false};
  return {true, Union(first.doubt, second.doubt)};
}

ShellText ShellDoubts::Placeholder(std::string_view spelling, Doubt doubt, ShellChar at) {
  ShellText text = Written(spelling, at);
  const int number = Add(std::move(doubt));
  for (ShellChar& each : text) {
    each.opaque = true;
    each.doubt = number;
  }
  return text;
}

ShellText ShellDoubts::UnderCondition(ShellText word, const std::string& variable, int condition) {
  const Doubt cause = doubts_[condition];
  int before = -1;
  int after = 0;
  for (ShellChar& each : word) {
    if (each.doubt != before) {
      before = each.doubt;
      Doubt doubt = doubts_[before];
      // What a branch needs matters only once it is known to be taken.
      if (before == 0 || !cause.variables.empty()) {
        doubt.variables = cause.variables.empty() ? std::set{variable} : cause.variables;
        doubt.reason = fmt::format("${} is set under a condition{}{}", variable,
                                   cause.reason.empty() ? "" : ", and ", cause.reason);
        doubt.remedy = !cause.remedy.empty()     ? cause.remedy
                       : cause.variables.empty() ? "keep only the branch that the job takes"
                                                 : "";
      }
      after = Add(std::move(doubt));
    }
    each.doubt = after;
  }
  return word;
}

ShellWords ShellDoubts::Merge(const ShellWords& first, const ShellWords& second,
                              const std::string& variable, int condition) {
  const auto [rest, other_rest] = std::ranges::mismatch(first, second, Same);
  ShellWords merged(first.begin(), rest);
  const FlagGroups one({rest, first.end()});
  const FlagGroups other({other_rest, second.end()});
  const auto doubt = [&](const ShellWords& group) {
    for (const ShellText& word : group) {
      const ShellText empty = Written("''", {});  // which has a character to carry the doubt
      merged.push_back(UnderCondition(word.empty() ? empty : word, variable, condition));
    }
  };
  doubt(one.groups[0]);
  doubt(other.groups[0]);
  for (size_t i = 1; i < one.groups.size(); ++i) {
    if (one.Shares(i, other)) {
      merged.insert(merged.end(), one.groups[i].begin(), one.groups[i].end());
    } else {
      doubt(one.groups[i]);
    }
  }
  for (size_t i = 1; i < other.groups.size(); ++i) {
    if (!other.Shares(i, one)) doubt(other.groups[i]);
  }
  return merged;
}

}  // namespace ppc::importer
