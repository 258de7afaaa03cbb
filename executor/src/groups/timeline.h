// Records what a rank does, and writes it as Perfetto's JSON trace events.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Event.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "faults/activity.h"
#include "faults/watchdog.h"
#include "ppc/executor/launch.h"
#include "ppc/schemas/sizes.h"

namespace ppc::runtime {

class Timeline {
 public:
  // Records its own lifetime. On a device, that is the time between two points of the stream.
  class Span {
   public:
    // A wait for other ranks.
    explicit Span(Timeline& timeline) : Span(timeline, nullptr, nullptr) {}
    Span(Timeline& timeline, const Call& call) : Span(timeline, &call, nullptr) {}
    Span(Timeline& timeline, const Op& op) : Span(timeline, nullptr, &op) {}
    ~Span();
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;

   private:
    Span(Timeline& timeline, const Call* call, const Op* op);

    Timeline& timeline_;
    int64_t index_ = -1;
  };

  Timeline(const Plan& plan, bool enabled, at::Device device);

  bool enabled() const { return enabled_; }
  // Reads the device's times for the call that has just ended.
  void EndCall();
  // The events since the last call of this, as members of a JSON array.
  std::string TakeEvents(int rank, const Sizes& sizes);

 private:
  struct Instant {
    int64_t nanoseconds = 0;  // of the system's clock, which all ranks roughly share
    std::unique_ptr<c10::Event> event;
  };
  struct Record {
    std::optional<Call> call;
    const Op* op = nullptr;
    Instant begin;
    Instant end;
  };

  Instant Now() const;

  const Plan& plan_;
  bool enabled_;
  at::Device device_;
  int64_t clock_offset_;
  std::vector<Record> records_;
  size_t resolved_ = 0;
};

// Brings every rank's events to rank 0, which writes the file. The store's keys must be fresh.
void GatherTimelines(const std::string& events, const Rendezvous& rendezvous, Watchdog& watchdog,
                     const std::filesystem::path& path);

}  // namespace ppc::runtime
