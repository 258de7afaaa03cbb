// Small helpers for the wording of messages.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace ppc {

// 12500 is "12,500".
std::string Grouped(int64_t number);

// "1 stage", "2 stages". Give `plural` where an "s" will not do.
std::string Count(int64_t number, std::string_view noun, std::string_view plural = {});

// "512 bytes", "7.50 GiB".
std::string ByteSize(int64_t bytes);

// "12.50 ms", "1.310 s".
std::string TimeSpan(int64_t nanoseconds);

// "a", "a or b", "a, b or c".
std::string JoinWords(std::span<const std::string> words, std::string_view conjunction);

// Only ASCII letters change.
std::string Lowered(std::string_view text);

// A user's text in backquotes, shortened if it is long.
std::string Quoted(std::string_view text);

// The length of the longest start of `bytes` that is UTF-8.
size_t ValidUtf8Length(std::string_view bytes);
// Columns count these, not bytes.
int CountCharacters(std::string_view text);

// Escapes control characters and invalid UTF-8, so that a user's text cannot drive a terminal.
std::string Printable(std::string_view text);

// The candidate that `word` is most likely a misspelling of, or nothing.
std::string Closest(std::string_view word, std::span<const std::string> candidates);

}  // namespace ppc
