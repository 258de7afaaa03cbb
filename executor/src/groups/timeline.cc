#include "groups/timeline.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>

#include <chrono>
#include <nlohmann/json.hpp>

#include "ppc/schemas/file_io.h"

namespace ppc::runtime {
namespace {

// The store refuses values of 8 MiB.
constexpr size_t kChunkBytes = size_t{4} << 20;

template <typename Clock>
int64_t Nanoseconds() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

// A double would lose the last digits.
std::string Microseconds(int64_t nanoseconds) {
  return fmt::format("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000);
}

std::string ShortName(const Op& op, const Plan& plan) {
  const auto compute = [&](char letter) {
    return fmt::format("{}{}{}", op.stage, letter, op.microbatch);
  };
  switch (op.kind) {
    case Op::kForward:
      return compute('F');
    case Op::kBackward:
      return compute('B');
    case Op::kBackwardInput:
      return compute('I');
    case Op::kBackwardWeight:
      return compute('W');
    case Op::kCollective:
      return std::string(Planned::Purpose_Name(plan.CollectiveOf(op)->purpose()));
    default:
      return KindName(op.kind);
  }
}

std::string Naming(const std::optional<Call>& call, const Op* op, const Plan& plan) {
  if (call) return fmt::format(R"("name":"{}","cat":"call")", DescribeCall(*call));
  if (op == nullptr) return R"("name":"waiting","cat":"waiting")";
  return fmt::format(R"("name":"{}","cat":"{}","args":{{"operation":{}}})", ShortName(*op, plan),
                     KindName(op->kind), nlohmann::json(DescribeOp(*op, plan)).dump());
}

std::string ChunkKey(int rank, size_t chunk) { return fmt::format("{}/{}", rank, chunk); }

// An empty chunk ends the text.
void PutEvents(c10d::Store& store, int rank, const std::string& events) {
  size_t chunk = 0;
  for (; chunk * kChunkBytes < events.size(); ++chunk) {
    store.set(ChunkKey(rank, chunk), events.substr(chunk * kChunkBytes, kChunkBytes));
  }
  store.set(ChunkKey(rank, chunk), std::string());
}

void AppendEvents(c10d::Store& store, int rank, std::string& out) {
  for (size_t chunk = 0;; ++chunk) {
    const std::string text = store.get_to_str(ChunkKey(rank, chunk));
    store.deleteKey(ChunkKey(rank, chunk));
    if (text.empty()) return;
    out += text;
  }
}

}  // namespace

Timeline::Span::Span(Timeline& timeline, const Call* call, const Op* op) : timeline_(timeline) {
  if (!timeline.enabled_) return;
  index_ = std::ssize(timeline.records_);
  timeline.records_.push_back({call ? std::optional(*call) : std::nullopt, op, timeline.Now()});
}

Timeline::Span::~Span() {
  if (index_ >= 0 && std::uncaught_exceptions() == 0)
    timeline_.records_[index_].end = timeline_.Now();
}

Timeline::Timeline(const Plan& plan, bool enabled, at::Device device)
    : plan_(plan),
      enabled_(enabled),
      device_(device),
      clock_offset_(Nanoseconds<std::chrono::system_clock>() -
                    Nanoseconds<std::chrono::steady_clock>()) {}

Timeline::Instant Timeline::Now() const {
  Instant now{Nanoseconds<std::chrono::steady_clock>() + clock_offset_};
  if (!device_.is_cpu()) {
    now.event = std::make_unique<c10::Event>(device_.type(), c10::EventFlag::BACKEND_DEFAULT);
    now.event->record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
  }
  return now;
}

void Timeline::EndCall() {
  if (!enabled_ || device_.is_cpu()) return;
  // The device is idle, so this last event happens now, and dates the others.
  Instant last = Now();
  last.event->synchronize();
  for (; resolved_ < records_.size(); ++resolved_) {
    for (Instant* instant : {&records_[resolved_].begin, &records_[resolved_].end}) {
      if (!instant->event) continue;
      const double milliseconds = instant->event->elapsedTime(*last.event);
      *instant = {last.nanoseconds - static_cast<int64_t>(milliseconds * 1e6)};
    }
  }
}

std::string Timeline::TakeEvents(int rank, const Sizes& sizes) {
  const Position at = sizes.PositionOf(rank);
  std::string out = fmt::format(
      R"({{"ph":"M","pid":{},"name":"process_name","args":{{"name":"rank {}: pipeline {}, data {}"}}}})",
      rank + 1, rank, at.pp_rank, at.dp_rank);
  for (const Record& record : records_) {
    if (record.end.nanoseconds == 0) continue;
    out += fmt::format(",\n{{\"ph\":\"X\",\"pid\":{0},\"tid\":{0},\"ts\":{1},\"dur\":{2},{3}}}",
                       rank + 1, Microseconds(record.begin.nanoseconds),
                       Microseconds(record.end.nanoseconds - record.begin.nanoseconds),
                       Naming(record.call, record.op, plan_));
  }
  records_.clear();
  resolved_ = 0;
  return out;
}

void GatherTimelines(const std::string& events, const Rendezvous& rendezvous, Watchdog& watchdog,
                     const std::filesystem::path& path) {
  c10d::Store& store = *rendezvous.store;
  if (rendezvous.rank != 0) {
    const int writer = 0;
    watchdog.Await({&writer, 1}, [&] {
      PutEvents(store, rendezvous.rank, events);
      store.wait({"written"});
    });
    return;
  }
  std::string text = "{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n" + events;
  for (int rank = 1; rank < rendezvous.world; ++rank) {
    text += ",\n";
    watchdog.Await({&rank, 1}, [&] { AppendEvents(store, rank, text); });
  }
  WriteFile(path, text + "\n]}\n");
  watchdog.Guard([&] { store.set("written", std::string("yes")); });
}

}  // namespace ppc::runtime
