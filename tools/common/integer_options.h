#pragma once

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <cstdint>
#include <string>

namespace ppc::tools {

// CLI::Range alone calls "8k" out of range.
inline CLI::Validator WholeNumber(int64_t most = INT32_MAX) {
  const auto check = [most](std::string& text) {
    if (CLI::Range(int64_t{1}, most)(text).empty()) return std::string();
    return fmt::format("{} is not a whole number from 1 to {}, written in digits", text, most);
  };
  return {check, ""};
}

// CLI11 reads 012 as octal, which is 10. Call this once all of a command's options are added.
inline void ReadIntegersAsDecimal(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const std::string type = option->get_type_name();
    if (!type.starts_with("INT") && !type.starts_with("UINT")) continue;
    option->transform([](std::string text) {
      const size_t start = text.find_first_not_of(" +-");
      while (start < text.size() && text[start] == '0' && text[start + 1] >= '0' &&
             text[start + 1] <= '9') {
        text.erase(start, 1);
      }
      return text;
    });
  }
}

}  // namespace ppc::tools
