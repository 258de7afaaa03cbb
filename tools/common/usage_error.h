#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "common/report.h"
#include "ppc/schemas/text.h"

namespace ppc::tools {

// CLI11 reports a required option before the mistyped word that was meant for it.
inline Error UsageError(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  const CLI::App& command = chosen.empty() ? app : *chosen[0];
  std::string message = error.what();
  std::string help =
      "see `" + app.get_name() + (chosen.empty() ? "" : " " + command.get_name()) + " --help`";
  std::vector<std::string> unknown = command.remaining();
  std::erase(unknown, "--");
  // Where extras are allowed, a plain word starts the user's own command, which lacks its `--`.
  if (unknown.empty() || (command.get_allow_extras() && !unknown[0].starts_with('-')))
    return {Code::kBadInput, message, help};
  const std::string word = unknown[0].substr(0, unknown[0].find('='));
  if (error.get_name() == "RequiredError" || command.get_allow_extras())
    message = CLI::ExtrasError({word}).what();
  std::vector<std::string> known;
  for (const CLI::App* each : command.get_subcommands({})) known.push_back(each->get_name());
  for (const CLI::Option* option : command.get_options())
    for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
  if (const std::string closest = Closest(word, known); !closest.empty())
    help = "did you mean `" + closest + "`? Otherwise " + help;
  return {Code::kBadInput, message, help};
}

}  // namespace ppc::tools
