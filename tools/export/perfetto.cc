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
  int64_t spans = 0;
  for (size_t rank = 0; rank < simulation.ranks.size(); ++rank) {
    const std::string head = fmt::format(R"({{"pid":{},"tid":{},)", rank + 1, rank + 1);
    fmt::format_to(out, R"({}{}"ph":"M","name":"process_name","args":{{"name":"rank {}"}}}})",
                   rank == 0 ? "\n" : ",\n", head, rank);
    const std::string next = ",\n" + head;
    fmt::format_to(out, R"({}"ph":"M","name":"thread_name","args":{{"name":"compute"}}}})", next);
    for (const Simulation::Event& event : simulation.ranks[rank].compute) {
      fmt::format_to(
          out,
          R"({}"ph":"X","cat":"compute","name":"{}","ts":{},"dur":{},"args":{{"stage":{},"microbatch":{},"collectives_us":{}}}}})",
          next, CellText(event.action), microseconds(event.start),
          microseconds(event.end - event.start), event.action.stage, event.action.microbatch,
          microseconds(event.waiting));
      fmt::format_to(out, R"({}"ph":"C","name":"total memory","ts":{},"args":{{"bytes":{}}}}})",
                     next, microseconds(event.start), event.peak_bytes);
      fmt::format_to(
          out, R"({}"ph":"C","name":"activations","ts":{},"args":{{"bytes":{}}}}})", next,
          microseconds(event.action.kind == ActionKind::kForward ? event.start : event.end),
          event.held_bytes);
    }
    // Transfers and chores may overlap, which only asynchronous events can.
    const auto span = [&](std::string_view category, std::string_view name, int64_t start,
                          int64_t end, std::string_view arguments) {
      const std::string shared =
          fmt::format(R"("cat":"{}","name":"{}","id":{})", category, name, ++spans);
      fmt::format_to(out, R"({}"ph":"b",{},"ts":{},"args":{{{}}}}})", next, shared,
                     microseconds(start), arguments);
      fmt::format_to(out, R"({}"ph":"e",{},"ts":{}}})", next, shared, microseconds(end));
    };
    for (const Simulation::Event& event : simulation.ranks[rank].sends) {
      span("transfer", "send", event.start, event.end,
           fmt::format(R"("message":"{}")", CellText(event.action)));
    }
    for (const Simulation::Chore& chore : simulation.ranks[rank].chores) {
      span(chore.kind == Simulation::Chore::Kind::kOptimizer ? "optimizer" : "collective",
           chore.Name(), chore.start, chore.end,
           chore.stage < 0 ? "" : fmt::format(R"("stage":{})", chore.stage));
    }
  }
  return text + "\n]}\n";
}

}  // namespace ppc::tools
