// Bash's arithmetic, which unlike a model's expressions rounds toward zero and assigns.
#include <fmt/format.h>

#include "frontends/shell_variables.h"
#include "ppc/schemas/text.h"

namespace ppc::importer::shell {
namespace {

struct Operator {
  std::string_view text;
  int precedence;
};
// One that starts another comes after it.
constexpr Operator kOperators[] = {{"||", 1},  {"&&", 2}, {"|", 3},  {"^", 4},  {"&", 5},
                                   {"==", 6},  {"!=", 6}, {"<<", 8}, {">>", 8}, {"<=", 7},
                                   {">=", 7},  {"<", 7},  {">", 7},  {"+", 9},  {"-", 9},
                                   {"**", 11}, {"*", 10}, {"/", 10}, {"%", 10}};

std::optional<int64_t> Apply(std::string_view operation, int64_t left, int64_t right) {
  int64_t value = 0;
  const auto unless = [&](bool overflows) {
    return overflows ? std::nullopt : std::optional(value);
  };
  if (operation == "+") return unless(__builtin_add_overflow(left, right, &value));
  if (operation == "-") return unless(__builtin_sub_overflow(left, right, &value));
  if (operation == "*") return unless(__builtin_mul_overflow(left, right, &value));
  if (operation == "/" || operation == "%") {
    if (right == 0 || (right == -1 && left == INT64_MIN)) return std::nullopt;
    return operation == "/" ? left / right : left % right;
  }
  if (IsAmong(operation, {"**", "<<", ">>"})) {
    if (right < 0 || right > 62) return std::nullopt;
    if (operation == ">>") return left >> right;
    if (operation == "<<") return Apply("*", left, int64_t{1} << right);
    std::optional<int64_t> power = 1;
    for (; power && right > 0; --right) power = Apply("*", *power, left);
    return power;
  }
  if (operation == "|") return left | right;
  if (operation == "&") return left & right;
  if (operation == "^") return left ^ right;
  if (operation == "||") return left != 0 || right != 0;
  if (operation == "&&") return left != 0 && right != 0;
  if (operation == "!=") return left != right;
  if (left == right) return operation.ends_with('=');
  return operation[0] == (left < right ? '<' : '>');
}

// Once a doubt is met, the values mean nothing, and only what is read and assigned counts.
class Calculator {
 public:
  Calculator(Variables& variables, ShellDoubts& doubts) : variables_(variables), doubts_(doubts) {}

  ShellText Run(const ShellText& formula) {
    const int64_t value = Evaluate(formula);
    const auto result = [&](int64_t number) {
      if (doubt_ == 0 && !failed_) return Written(std::to_string(number), variables_.at);
      Doubt doubt = doubts_[doubt_];
      doubt.kind = Doubt::Kind::kValue;
      if (doubt_ == 0) doubt.reason = "ppc cannot work out " + Quoted(Trimmed(Spell(formula)));
      return variables_.Placeholder("$((...))", std::move(doubt));
    };
    // What cannot be parsed may assign to any name in it.
    if (failed_) NoteAssignable(formula);
    for (const auto& [name, number] : assigned_) variables_.Assign(name, result(number));
    return result(value);
  }

 private:
  void NoteAssignable(const ShellText& formula) {
    const std::string text = Spell(formula);
    if (text.find('=') == std::string::npos && text.find("++") == std::string::npos &&
        text.find("--") == std::string::npos)
      return;
    for (rest_ = text; !rest_.empty();) {
      const std::string name = TakeWord();
      if (name.empty() && !rest_.empty()) rest_.remove_prefix(1);
      const std::string_view next = Trimmed(rest_);
      if (IsName(name) && !next.starts_with("==") && next.find_first_of("[=+-*/%") == 0)
        assigned_[name] = 0;
    }
  }

  int64_t Evaluate(const ShellText& formula) {
    constexpr size_t kLongest = 1000;
    variables_.Spend(formula.size() + 1);
    std::string text;
    for (const ShellChar& each : formula) text += each.doubt == 0 ? each.c : '1';
    if (!skipping_ || doubt_ != 0) doubt_ = doubts_.Union(doubt_, doubts_.Union(formula));
    failed_ |= text.size() > kLongest;
    if (failed_ || Trimmed(text).empty()) return 0;
    const std::string_view outer = std::exchange(rest_, text);
    const int64_t value = Sequence();
    failed_ |= !Trimmed(rest_).empty();
    rest_ = outer;
    return value;
  }

  bool Sees(std::string_view word) {
    rest_ = Trimmed(rest_);
    return !failed_ && rest_.starts_with(word);
  }

  bool Take(std::string_view word) {
    if (!Sees(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  std::string TakeWord() {
    rest_ = Trimmed(rest_);
    const std::string word(rest_.begin(), std::ranges::find_if_not(rest_, IsNameChar));
    rest_.remove_prefix(word.size());
    return word;
  }

  bool Counts() const { return !skipping_ && doubt_ == 0; }

  int64_t Checked(std::string_view operation, int64_t left, int64_t right) {
    const std::optional<int64_t> value = Apply(operation, left, right);
    failed_ |= !value && Counts();
    return value.value_or(0);
  }

  int64_t Read(const std::string& name) {
    if (skipping_ && doubt_ == 0) return 0;
    const auto found = assigned_.find(name);
    return found != assigned_.end() ? found->second : Evaluate(variables_.Value(name));
  }

  int64_t Write(const std::string& name, int64_t value) {
    if (!skipping_ || doubt_ != 0) assigned_[name] = value;
    return value;
  }

  template <typename Reader>
  int64_t SkippingIf(bool skips, Reader read) {
    const bool before = std::exchange(skipping_, skipping_ || skips);
    const int64_t value = read();
    skipping_ = before;
    return value;
  }

  int64_t Sequence() {
    int64_t value = Choice();
    while (Take(",")) value = Choice();
    return value;
  }

  int64_t Choice() {
    const int64_t test = Binary(1);
    if (!Take("?")) return test;
    const int64_t first = SkippingIf(test == 0, [&] { return Sequence(); });
    failed_ |= !Take(":");
    const int64_t second = SkippingIf(test != 0, [&] { return Choice(); });
    return test != 0 ? first : second;
  }

  int64_t Binary(int least) {
    for (int64_t value = Operand();;) {
      const auto* next =
          std::ranges::find_if(kOperators, [&](const Operator& each) { return Sees(each.text); });
      if (next == std::end(kOperators) || next->precedence < least) return value;
      Take(next->text);
      const bool settled = next->text == (value != 0 ? "||" : "&&");
      const int tighter = next->precedence + (next->text == "**" ? 0 : 1);
      value = Checked(next->text, value, SkippingIf(settled, [&] { return Binary(tighter); }));
    }
  }

  int64_t Operand() {
    constexpr int kDeepest = 100;
    failed_ |= ++depth_ > kDeepest;
    const int64_t value = failed_ ? 0 : Unary();
    --depth_;
    return value;
  }

  int64_t Unary() {
    if (Take("(")) {
      const int64_t value = Sequence();
      failed_ |= !Take(")");
      return value;
    }
    if ((Sees("++") || Sees("--")) && IsName(Trimmed(rest_.substr(2)).substr(0, 1))) {
      const int step = Take("++") ? 1 : (Take("--"), -1);
      const std::string name = TakeWord();
      return Write(name, Checked("+", Read(name), step));
    }
    if (Take("-")) return Checked("-", 0, Operand());
    if (Take("+")) return Operand();
    if (Take("!")) return Operand() == 0 ? 1 : 0;
    if (Take("~")) return ~Operand();
    const std::string word = TakeWord();
    if (IsName(word)) return Named(word);
    const std::optional<int64_t> number = ParseInteger(word);
    const bool is_octal = word.size() > 1 && word[0] == '0';
    failed_ |= word.empty() || (Counts() && (!number || is_octal));
    return number.value_or(0);
  }

  int64_t Named(const std::string& name) {
    if (const bool up = Take("++"); up || Take("--")) {
      const int64_t value = Read(name);
      Write(name, Checked("+", value, up ? 1 : -1));
      return value;
    }
    if (!Sees("==") && Take("=")) return Write(name, Choice());
    for (const std::string operation : {"+", "-", "*", "/", "%", "<<", ">>", "&", "|", "^"}) {
      if (!Take(operation + "=")) continue;
      const int64_t before = Read(name);
      return Write(name, Checked(operation, before, Choice()));
    }
    return Read(name);
  }

  Variables& variables_;
  ShellDoubts& doubts_;
  std::string_view rest_;
  std::map<std::string, int64_t> assigned_;
  int doubt_ = 0;
  int depth_ = 0;
  bool skipping_ = false;  // in the side of &&, || or ?: that is not evaluated
  bool failed_ = false;
};

}  // namespace

ShellText Calculate(const ShellText& formula, Variables& variables, ShellDoubts& doubts) {
  return Calculator(variables, doubts).Run(formula);
}

}  // namespace ppc::importer::shell
