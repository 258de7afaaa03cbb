#include "ppc/schemas/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <numeric>
#include <vector>

#include "base/utf8.h"

namespace ppc {
namespace {

// Letter case is ignored, and two swapped letters count as one edit.
size_t EditDistance(std::string_view x, std::string_view y) {
  const auto same = [&](size_t i, size_t j) {
    return std::tolower(static_cast<unsigned char>(x[i - 1])) ==
           std::tolower(static_cast<unsigned char>(y[j - 1]));
  };
  std::vector table(x.size() + 1, std::vector<size_t>(y.size() + 1));
  std::iota(table[0].begin(), table[0].end(), 0);
  for (size_t i = 1; i <= x.size(); ++i) {
    table[i][0] = i;
    for (size_t j = 1; j <= y.size(); ++j) {
      table[i][j] = std::min(
          {table[i - 1][j] + 1, table[i][j - 1] + 1, table[i - 1][j - 1] + (same(i, j) ? 0 : 1)});
      if (i > 1 && j > 1 && same(i, j - 1) && same(i - 1, j)) {
        table[i][j] = std::min(table[i][j], table[i - 2][j - 2] + 1);
      }
    }
  }
  return table.back().back();
}

}  // namespace

std::string Grouped(int64_t number) {
  std::string text = std::to_string(number);
  const int first_digit = number < 0 ? 1 : 0;
  for (int i = static_cast<int>(text.size()) - 3; i > first_digit; i -= 3) text.insert(i, ",");
  return text;
}

std::string Count(int64_t number, std::string_view noun, std::string_view plural) {
  if (number == 1) return fmt::format("1 {}", noun);
  if (plural.empty()) return fmt::format("{} {}s", Grouped(number), noun);
  return fmt::format("{} {}", Grouped(number), plural);
}

std::string ByteSize(int64_t bytes) {
  if (bytes < 1024) return Count(bytes, "byte");
  double size = static_cast<double>(bytes) / 1024;
  std::string_view prefixes = "KMGTPE";
  while (size >= 1024) {
    size /= 1024;
    prefixes.remove_prefix(1);
  }
  return fmt::format("{:.2f} {}iB", size, prefixes.front());
}

std::string TimeSpan(int64_t nanoseconds) {
  const auto time = static_cast<double>(nanoseconds);
  if (time < 1e6) return fmt::format("{:.2f} us", time / 1e3);
  return time < 1e9 ? fmt::format("{:.2f} ms", time / 1e6) : fmt::format("{:.3f} s", time / 1e9);
}

std::string JoinWords(std::span<const std::string> words, std::string_view conjunction) {
  std::string text;
  for (size_t i = 0; i < words.size(); ++i) {
    if (i > 0) text += i + 1 < words.size() ? ", " : fmt::format(" {} ", conjunction);
    text += words[i];
  }
  return text;
}

std::string Quoted(std::string_view text) {
  constexpr size_t kLongest = 80;
  if (text.size() <= kLongest) return fmt::format("`{}`", text);
  size_t cut = kLongest;
  while (cut > 0 && (text[cut] & 0xC0) == 0x80) --cut;
  return fmt::format("`{}...`", text.substr(0, cut));
}

std::string Printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto first = static_cast<unsigned char>(text[0]);
    const size_t length = Utf8Length(text);
    const bool high_control = length == 2 && first == 0xC2 && (text[1] & 0xE0) == 0x80;
    const bool escaped = length == 0 || first < 0x20 || first == 0x7F || high_control;
    result += escaped ? fmt::format("\\x{:02x}", first) : std::string(text.substr(0, length));
    text.remove_prefix(escaped ? 1 : length);
  }
  return result;
}

std::string Closest(std::string_view word, std::span<const std::string> candidates) {
  if (word.size() > 100) return {};
  std::string best;
  size_t best_distance = 1 + (word.size() + 1) / 3;
  for (const std::string& candidate : candidates) {
    if (candidate.size() >= word.size() + best_distance) continue;
    const size_t distance = EditDistance(word, candidate);
    if (distance < best_distance) {
      best = candidate;
      best_distance = distance;
    }
  }
  return best;
}

}  // namespace ppc
