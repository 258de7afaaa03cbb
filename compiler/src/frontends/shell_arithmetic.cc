// Bash's arithmetic, which unlike a model's expressions rounds toward zero and has powers.
#include "frontends/facts.h"
#include "frontends/shell_text.h"

namespace ppc::importer {
namespace {

class Calculator {
 public:
  explicit Calculator(std::string_view text) : text_(text) {}

  std::optional<int64_t> Run() {
    const int64_t value = Sum();
    return failed_ || !Trimmed(text_).empty() ? std::nullopt : std::optional(value);
  }

 private:
  bool Take(std::string_view word) {
    text_ = Trimmed(text_);
    if (failed_ || !text_.starts_with(word)) return false;
    text_.remove_prefix(word.size());
    return true;
  }

  int64_t Sum() {
    for (int64_t value = Product();;) {
      if (Take("+")) {
        failed_ |= __builtin_add_overflow(value, Product(), &value);
      } else if (Take("-")) {
        failed_ |= __builtin_sub_overflow(value, Product(), &value);
      } else {
        return value;
      }
    }
  }

  int64_t Product() {
    for (int64_t value = Power();;) {
      if (Take("*")) {
        failed_ |= __builtin_mul_overflow(value, Power(), &value);
      } else if (const bool divides = Take("/"); divides || Take("%")) {
        const int64_t divisor = Power();
        failed_ |= divisor == 0 || (divisor == -1 && value == INT64_MIN);
        if (!failed_) value = divides ? value / divisor : value % divisor;
      } else {
        return value;
      }
    }
  }

  int64_t Power() {
    const int64_t base = Operand();
    if (!Take("**")) return base;
    int64_t exponent = Power();
    failed_ |= exponent < 0 || exponent > 63;
    int64_t value = 1;
    for (; !failed_ && exponent > 0; --exponent)
      failed_ = __builtin_mul_overflow(value, base, &value);
    return value;
  }

  int64_t Operand() {
    int64_t value = 0;
    if (Take("(")) {
      value = Sum();
      failed_ |= !Take(")");
    } else if (Take("-")) {
      failed_ |= __builtin_sub_overflow(0, Operand(), &value);
    } else {
      const std::string_view digits = text_.substr(0, text_.find_first_not_of("0123456789"));
      const std::optional<int64_t> number = ParseInteger(digits);
      failed_ |= !number || (digits.size() > 1 && digits[0] == '0');  // That would be octal.
      text_.remove_prefix(digits.size());
      value = number.value_or(0);
    }
    return value;
  }

  std::string_view text_;
  bool failed_ = false;
};

}  // namespace

std::optional<int64_t> EvaluateArithmetic(std::string_view text) {
  constexpr size_t kLongest = 1000;  // which also bounds the recursion
  return text.size() > kLongest ? std::nullopt : Calculator(text).Run();
}

}  // namespace ppc::importer
