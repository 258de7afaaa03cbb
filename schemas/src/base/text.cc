#include "ppc/schemas/text.h"

#include <fmt/format.h>
#include <iconv.h>

#include <algorithm>
#include <cctype>
#include <memory>
#include <numeric>
#include <vector>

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

std::string Lowered(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

std::string Quoted(std::string_view text) {
  constexpr size_t kLongest = 80;
  if (text.size() <= kLongest) return fmt::format("`{}`", text);
  size_t cut = kLongest;
  while (cut > 0 && (text[cut] & 0xC0) == 0x80) --cut;
  return fmt::format("`{}...`", text.substr(0, cut));
}

size_t ValidUtf8Length(std::string_view bytes) {
  const std::unique_ptr<void, int (*)(iconv_t)> converter(iconv_open("UTF-8", "UTF-8"),
                                                          iconv_close);
  std::string copy(bytes.size(), '\0');
  char* from = const_cast<char*>(bytes.data());
  char* to = copy.data();
  size_t unread = bytes.size();
  size_t room = bytes.size();
  iconv(converter.get(), &from, &unread, &to, &room);
  return bytes.size() - unread;
}

int CountCharacters(std::string_view text) {
  return static_cast<int>(std::ranges::count_if(text, [](char c) { return (c & 0xC0) != 0x80; }));
}

std::string Printable(std::string_view text) {
  std::string result;
  for (size_t at = 0, valid_end = ValidUtf8Length(text); at < text.size(); ++at) {
    if (at > valid_end) valid_end = at + ValidUtf8Length(text.substr(at));
    const auto byte = static_cast<unsigned char>(text[at]);
    const bool high_control = byte == 0xC2 && at < valid_end && (text[at + 1] & 0xE0) == 0x80;
    if (high_control) valid_end = at;
    const bool escaped = at == valid_end || byte < 0x20 || byte == 0x7F;
    result += escaped ? fmt::format("\\x{:02x}", byte) : std::string(1, text[at]);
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
