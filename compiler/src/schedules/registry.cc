#include <algorithm>

#include "schedules/schedules.h"

namespace ppc {
namespace {

constexpr NamedSchedule kSchedules[] = {
    {"ONE_F_ONE_B", Placement::kLooped, 1, false, OneForwardOneBackward},
    {"GPIPE", Placement::kLooped, 1, false, BreadthFirst},
    {"INTERLEAVED", Placement::kLooped, 2, true, Interleaved},
    {"LOOPED_BFS", Placement::kLooped, 2, true, BreadthFirst},
    {"ZB_H1", Placement::kLooped, 1, false, ZeroBubbleH1},
    {"ZB_H2", Placement::kLooped, 1, false, ZeroBubbleH2},
    {"INTERLEAVED_ZB", Placement::kLooped, 2, true, InterleavedZeroBubble},
    {"ZB_V", Placement::kVee, 2, false, ZeroBubbleV},
    {"V_HALF", Placement::kVee, 2, false, VHalf},
    {"V_MIN", Placement::kVee, 2, false, VMin},
    {"DUALPIPE_V", Placement::kVee, 2, false, DualPipeV},
};

}  // namespace

std::span<const NamedSchedule> NamedSchedules() { return kSchedules; }

const NamedSchedule* FindSchedule(std::string_view name) {
  const NamedSchedule* found = std::ranges::find(kSchedules, name, &NamedSchedule::name);
  return found == std::end(kSchedules) ? nullptr : found;
}

}  // namespace ppc
