// Commands that need LibTorch live in sibling programs, so that `ppc` starts without it.
#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "cli/commands.h"

namespace ppc::tools {

void HandOver(const std::string& name, int argc, char** argv) {
  std::string program = std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
  std::vector<char*> arguments(argv, argv + argc);
  arguments[0] = program.data();
  arguments.push_back(nullptr);
  execv(program.c_str(), arguments.data());
  throw Error(Code::kBadInput, fmt::format("cannot start `{}`: {}", program, std::strerror(errno)),
              "this command needs the executor: build ppc with PPC_EXECUTOR=ON");
}

}  // namespace ppc::tools
