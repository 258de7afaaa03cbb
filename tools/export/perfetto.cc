#include "export/perfetto.h"

#include <fmt/format.h>

#include <iterator>

namespace ppc::tools {

// Nothing here is a user's text, so it is written without a JSON library, which for a million
// events would take gigabytes.
std::string PerfettoTimeline(const Simulation& simulation) {
  const auto microseconds = [](int64_t nanoseconds) {
    return fmt::format("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000);
  };
  std::string text = R"({"displayTimeUnit":"ms","traceEvents":[)";
  const auto out = std::back_inserter(text);
  int64_t transfers = 0;
  for (size_t rank = 0; rank < simulation.ranks.size(); ++rank) {
    const std::string head = fmt::format(R"({{"pid":{},"tid":{},)", rank + 1, rank + 1);
    fmt::format_to(out, R"({}{}"ph":"M","name":"process_name","args":{{"name":"rank {}"}}}})",
                   rank == 0 ? "\n" : ",\n", head, rank);
    const std::string next = ",\n" + head;
    fmt::format_to(out, R"({}"ph":"M","name":"thread_name","args":{{"name":"compute"}}}})", next);
    for (const Simulation::Event& event : simulation.ranks[rank].compute) {
      fmt::format_to(
          out,
          R"({}"ph":"X","cat":"compute","name":"{}","ts":{},"dur":{},"args":{{"stage":{},"microbatch":{}}}}})",
          next, CellText(event.action), microseconds(event.start),
          microseconds(event.end - event.start), event.action.stage, event.action.microbatch);
      fmt::format_to(
          out, R"({}"ph":"C","name":"activations","ts":{},"args":{{"bytes":{}}}}})", next,
          microseconds(event.action.kind == ActionKind::kForward ? event.start : event.end),
          event.held_bytes);
    }
    // Transfers may overlap, which only asynchronous events can.
    for (const Simulation::Event& event : simulation.ranks[rank].sends) {
      ++transfers;
      fmt::format_to(
          out,
          R"({}"ph":"b","cat":"transfer","name":"send","id":{},"ts":{},"args":{{"message":"{}"}}}})",
          next, transfers, microseconds(event.start), CellText(event.action));
      fmt::format_to(out, R"({}"ph":"e","cat":"transfer","name":"send","id":{},"ts":{}}})", next,
                     transfers, microseconds(event.end));
    }
  }
  return text + "\n]}\n";
}

}  // namespace ppc::tools
