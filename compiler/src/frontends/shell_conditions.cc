#include "frontends/shell_conditions.h"

#include <fnmatch.h>
#include <regex.h>

namespace ppc::importer::shell {
namespace {

// The C library's matchers take too long on some long patterns.
constexpr size_t kLongestPattern = 200;

std::string Escaped(const ShellText& pattern, std::string_view special) {
  std::string text;
  for (const ShellChar& each : pattern) {
    if (each.quoted && special.find(each.c) != std::string_view::npos) text += '\\';
    text += each.c;
  }
  return text;
}

class Tester {
 public:
  Tester(const ShellWords& words, bool extended, Variables& variables, ShellDoubts& doubts)
      : rest_(words), extended_(extended), variables_(variables), doubts_(doubts) {}

  Truth Run() {
    if (rest_.empty()) return {false};
    // In `[`, an unquoted word in doubt may be any number of words.
    int unquoted = 0;
    for (const ShellText& word : rest_) {
      if (!extended_ && DoubtOf(word) != 0 &&
          std::ranges::none_of(word, [](ShellChar each) { return each.quoted; }))
        unquoted = doubts_.Union(unquoted, doubts_.Union(word));
    }
    const bool is_short = rest_.size() <= 3;
    const Truth truth = Any();
    if (!failed_ && rest_.empty() && (truth.doubt != 0 || unquoted == 0)) return truth;
    if (unquoted != 0) return {.doubt = unquoted};
    // A test that bash cannot read fails, but ppc is sure of that only for a short one.
    return is_short && !extended_ ? Truth{false} : doubts_.Undecided();
  }

 private:
  // The word at `offset`, if it could be an operator.
  std::string Operator(size_t offset) const {
    if (offset >= rest_.size() || DoubtOf(rest_[offset]) != 0) return "";
    return extended_ && !rest_[offset].empty() && rest_[offset][0].quoted ? ""
                                                                          : Spell(rest_[offset]);
  }

  const ShellText& Next() {
    const ShellText& word = rest_.front();
    rest_ = rest_.subspan(1);
    return word;
  }

  bool Take(std::string_view word) {
    if (Operator(0) != word) return false;
    Next();
    return true;
  }

  Truth Any() {
    Truth truth = All();
    while (Take(extended_ ? "||" : "-o")) truth = doubts_.Either(truth, All());
    return truth;
  }

  Truth All() {
    Truth truth = One();
    while (Take(extended_ ? "&&" : "-a")) truth = doubts_.Both(truth, One());
    return truth;
  }

  Truth One() {
    constexpr int kMostTerms = 200;
    failed_ |= rest_.empty() || ++terms_ > kMostTerms;
    if (failed_) return {};
    const std::string first = Operator(0);
    const std::string second = Operator(1);
    const bool compares =
        rest_.size() >= 3 && IsAmong(second, {"=", "==", "!=", "=~", "<", ">", "-eq", "-ne", "-lt",
                                              "-le", "-gt", "-ge", "-nt", "-ot", "-ef"});
    if (compares && (first != "!" || (terms_ == 1 && rest_.size() == 3))) {
      const ShellText& left = Next();
      Next();
      return Compare(left, second, Next());
    }
    const bool joins =
        !extended_ && terms_ == 1 && rest_.size() == 3 && IsAmong(second, {"-a", "-o"});
    if (rest_.size() == 1 || joins) return !IsEmpty(Next(), doubts_);
    if (Take("!")) return !One();
    if (Take("(")) {
      const Truth truth = Any();
      failed_ |= !Take(")");
      return truth;
    }
    if (first.size() != 2 || first[0] != '-' ||
        std::isalpha(static_cast<unsigned char>(first[1])) == 0)
      return !IsEmpty(Next(), doubts_);
    Next();
    const ShellText& operand = Next();
    if (first == "-z") return IsEmpty(operand, doubts_);
    if (first == "-n") return !IsEmpty(operand, doubts_);
    if (first != "-v" || !IsName(Spell(operand))) return doubts_.Undecided();
    const std::string name = Spell(operand);
    return {variables_.IsSet(name), doubts_.Union(variables_.Value(name))};
  }

  Truth Compare(const ShellText& left, const std::string& operation, const ShellText& right) {
    if (operation == "!=") return !Compare(left, "=", right);
    if (operation[0] == '=' && operation != "=~" && right.empty()) return IsEmpty(left, doubts_);
    if (IsAmong(operation, {"-nt", "-ot", "-ef"})) return doubts_.Undecided();
    if (operation == "=~") return Search(left, right);
    if (const int doubt = doubts_.Union(doubts_.Union(left), doubts_.Union(right)))
      return {.doubt = doubt};
    if (operation[0] == '-') return CompareNumbers(left, operation, right);
    if (operation[0] != '=') return doubts_.Undecided();  // The order is the locale's.
    return extended_ ? Matches(left, right, doubts_) : Truth{Spell(left) == Spell(right)};
  }

  Truth CompareNumbers(ShellText left, const std::string& operation, ShellText right) {
    if (extended_) {
      for (ShellText* each : {&left, &right}) *each = Calculate(*each, variables_, doubts_);
      if (const int doubt = doubts_.Union(DoubtOf(left), DoubtOf(right))) return {.doubt = doubt};
    }
    const auto number = [&](const ShellText& word) {
      const std::string text(Trimmed(Spell(word)));
      const std::optional<int64_t> value = ParseInteger(text.substr(text.starts_with('+') ? 1 : 0));
      failed_ |= !value;
      return value.value_or(0);
    };
    const int64_t first = number(left);
    const int64_t second = number(right);
    if (first == second) return {IsAmong(operation, {"-eq", "-le", "-ge"})};
    return {operation == "-ne" || operation[1] == (first < second ? 'l' : 'g')};
  }

  Truth Search(const ShellText& text, const ShellText& pattern) {
    variables_.Distrust("BASH_REMATCH", {.kind = Doubt::Kind::kValue,
                                         .reason = "ppc does not work out what `=~` captures"});
    if (const int doubt = doubts_.Union(doubts_.Union(text), doubts_.Union(pattern)))
      return {.doubt = doubt};
    const std::string expression = Escaped(pattern, "\\.[]()*+?{}|^$");
    // Counted repetitions and back-references can take the matcher exponential time.
    bool is_slow = expression.size() > kLongestPattern || std::ranges::count(expression, '+') > 8 ||
                   expression.find('{') != std::string::npos;
    for (char digit = '1'; digit <= '9'; ++digit)
      is_slow |= expression.find(std::string{'\\', digit}) != std::string::npos;
    regex_t compiled;
    if (is_slow || regcomp(&compiled, expression.c_str(), REG_EXTENDED | REG_NOSUB) != 0)
      return doubts_.Undecided();
    const bool found = regexec(&compiled, Spell(text).c_str(), 0, nullptr, 0) == 0;
    regfree(&compiled);
    return {found};
  }

  std::span<const ShellText> rest_;
  bool extended_;
  Variables& variables_;
  ShellDoubts& doubts_;
  int terms_ = 0;
  bool failed_ = false;
};

}  // namespace

Truth IsEmpty(const ShellText& text, ShellDoubts& doubts) {
  if (std::ranges::any_of(text, [](ShellChar each) { return each.doubt == 0 && !IsSpace(each); }))
    return {false};
  const int doubt = doubts.Union(text);
  return {text.empty(), doubt, IsPlaceholder(text) && doubts.KindOf(doubt) == Doubt::Kind::kUnset};
}

Truth Matches(const ShellText& text, const ShellText& pattern, ShellDoubts& doubts) {
  const std::string glob = Escaped(pattern, "\\*?[]()!^-");
  if (glob == "*" && DoubtOf(pattern) == 0) return {true};
  if (const int doubt = doubts.Union(doubts.Union(text), doubts.Union(pattern)))
    return {.doubt = doubt};
  const bool is_extended =
      std::ranges::any_of(pattern, [](ShellChar each) { return each.c == '(' && !each.quoted; });
  if (is_extended || glob.size() > kLongestPattern) return doubts.Undecided();
  return {fnmatch(glob.c_str(), Spell(text).c_str(), 0) == 0};
}

Truth Test(const ShellWords& words, bool extended, Variables& variables, ShellDoubts& doubts) {
  return Tester(words, extended, variables, doubts).Run();
}

}  // namespace ppc::importer::shell
