// Whole-file reading and writing. Every call throws ppc::Error with `bad-input` on failure.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace ppc {

// Refuses a file that is missing, unreadable or larger than `max_bytes`.
std::string ReadFile(const std::filesystem::path& path, int64_t max_bytes);

// Writes beside the file and renames, so that an existing file survives any failure.
void WriteFile(const std::filesystem::path& path, std::string_view content);

// Fails now, and not after long work, if WriteFile could not make this file. It writes nothing.
void RequireWritable(const std::filesystem::path& path);

// Text has none but those of white space, and a binary model or plan always has some.
bool HasControlCharacters(std::string_view content);

// Refuses what is not UTF-8. Drops byte-order marks, and makes line ends and spaces plain ones.
std::string DecodeText(std::string_view content, const std::string& name);

// Escapes what DecodeText would change in a quoted string, so that a name is read back as it was.
std::string EscapeInvisible(std::string_view text);

}  // namespace ppc
