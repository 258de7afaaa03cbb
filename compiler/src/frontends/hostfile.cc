// DeepSpeed's hostfile: a line `NAME slots=N` for each node.
#include <fmt/format.h>

#include <map>
#include <sstream>

#include "frontends/facts.h"
#include "ppc/schemas/text.h"

namespace ppc::importer {
namespace {

struct Host {
  std::string name;
  int64_t slots = 0;
};

// Like DeepSpeed, it ignores whatever follows the digits.
Host ParseHost(std::string_view line, const Location& where, Diagnostics& out) {
  const std::string_view name = line.substr(0, line.find_first_of(" \t"));
  const std::string_view field = Trimmed(line.substr(name.size()));
  std::string_view rest = field.starts_with("slots") ? Trimmed(field.substr(5)) : "";
  rest = rest.starts_with('=') ? Trimmed(rest.substr(1)) : "";
  const std::string_view digits = rest.substr(0, rest.find_first_not_of("0123456789"));
  const int64_t slots = ParseInteger(digits).value_or(0);
  if (slots < 1 || slots > kLargestSize) {
    Refuse(where, fmt::format("{} is not a host with a number of devices", Quoted(line)),
           "write each line as: worker-1 slots=8");
  }
  if (!field.starts_with(fmt::format("slots={}", digits))) {
    out.Warning(Code::kBadInput, "DeepSpeed refuses a space around the `=` of `slots=`")
        .At(where)
        .Help(fmt::format("write slots={}", slots));
  }
  return {std::string(name), slots};
}

}  // namespace

void ReadHostfile(const std::string& path, Importer& importer) {
  std::istringstream text(ReadText(path));
  std::map<std::string, int> line_of_host;
  std::optional<Host> first;
  Location where{path, 0, 1};
  for (std::string whole; std::getline(text, whole);) {
    ++where.line;
    const std::string_view line = Trimmed(whole);
    if (line.empty() || line.starts_with('#')) continue;
    const Host host = ParseHost(line, where, importer.result.diagnostics);
    if (const auto [earlier, is_new] = line_of_host.try_emplace(host.name, where.line); !is_new) {
      Refuse(where,
             fmt::format("the host {} is repeated; it is also on line {}", Quoted(host.name),
                         earlier->second),
             "list each host once");
    }
    if (!first) first = host;
    if (host.slots != first->slots && !importer.facts.devices_per_node.from_option) {
      Refuse(where,
             fmt::format("{} has {}, but {} has {}", Quoted(host.name), Count(host.slots, "slot"),
                         Quoted(first->name), first->slots),
             "a model has equal nodes: give --devices-per-node, and --nodes if needed, to match "
             "the number of ranks");
    }
  }
  if (!first)
    Refuse({path}, fmt::format("`{}` lists no hosts", path),
           "write a line for each, as: worker-1 slots=8");
  importer.Learn(importer.facts.nodes, std::ssize(line_of_host),
                 {.file = path, .label = "the number of hosts"});
  importer.Learn(importer.facts.devices_per_node, first->slots,
                 {path, line_of_host[first->name], 1, "`slots`"});
}

}  // namespace ppc::importer
