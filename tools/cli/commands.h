// The subcommands of `ppc`. main.cc parses the arguments; each command has a file of its own.
#pragma once

#include <string>
#include <vector>

#include "common/report.h"
#include "ppc/compiler/options.h"
#include "ppc/verifier/options.h"

namespace ppc::tools {

struct CompileArguments {
  std::string model;
  std::string output = "plan.pb";
  std::string schedule;
  bool no_verify = false;
  CompileOptions compile;
  VerifyOptions verify;
};
void CompileCommand(CompileArguments arguments, Report& report);

struct VerifyArguments {
  std::vector<std::string> files;
  VerifyOptions options;
};
void VerifyCommand(const VerifyArguments& arguments, Report& report);

// Whether a file is a schedule in PyTorch's CSV form, and the verdict on one with or without its
// communication.
bool IsSchedule(const std::string& path, std::string_view content);

struct SimulateArguments {
  std::string file;
  bool compare = false;
  CompileOptions compile;
};
void SimulateCommand(const SimulateArguments& arguments, Report& report);

struct ExportArguments {
  std::string file;
  std::string to;
  std::string output;
};
void ExportCommand(const ExportArguments& arguments, Report& report);

// With no code, it lists them all.
void ExplainCommand(const std::string& code, Report& report);

// Replaces this process with the program `name` from the same folder. It returns only by throwing.
[[noreturn]] void HandOver(const std::string& name, int argc, char** argv);

// What was proved and assumed, as indented lines.
std::string ListFindings(const Findings& findings);

}  // namespace ppc::tools
