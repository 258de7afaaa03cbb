// One entry of a rank's list, in the form that schedules, plans and PyTorch's CSVs share.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ppc/schemas/diagnostic.h"

namespace ppc {

enum class ActionKind : uint8_t {
  kForward,
  kBackward,
  kBackwardInput,
  kBackwardWeight,
  kSendActivation,
  kRecvActivation,
  kSendGradient,
  kRecvGradient,
  // These have no microbatch.
  kReduceGradients,
  kUnshard,
  kReshard,
};

struct Action {
  ActionKind kind = ActionKind::kForward;
  int32_t stage = 0;
  int32_t microbatch = 0;

  bool is_compute() const { return kind <= ActionKind::kBackwardWeight; }
  bool is_send() const {
    return kind == ActionKind::kSendActivation || kind == ActionKind::kSendGradient;
  }
  bool is_recv() const {
    return kind == ActionKind::kRecvActivation || kind == ActionKind::kRecvGradient;
  }
  bool is_message() const { return is_send() || is_recv(); }
  bool carries_gradient() const {
    return kind == ActionKind::kSendGradient || kind == ActionKind::kRecvGradient;
  }
  // The stage at the other end of a message.
  int32_t other_stage() const { return is_send() == carries_gradient() ? stage - 1 : stage + 1; }

  bool operator==(const Action&) const = default;
};

// One list for each pipeline rank.
using ActionLists = std::vector<std::vector<Action>>;

// As PyTorch spells it: "2F0", "3RECV_B1".
std::string CellText(const Action& action);
// In words: "the forward of stage 2, microbatch 0".
std::string Describe(const Action& action);

// A schedule in PyTorch's CSV form. A fused pair counts as its two actions.
struct ScheduleTable {
  struct Cell {
    int32_t line = 0;    // from 1
    int32_t column = 0;  // of its first character, from 1
    int32_t number = 0;  // in its row, from 1, counting empty cells
  };

  std::string file;
  ActionLists rows;
  std::vector<std::vector<Cell>> cells;  // beside `rows`
  int32_t stages = 0;                    // from the highest indices
  int32_t microbatches = 0;

  // Whether it has any SEND, RECV, UNSHARD or RESHARD.
  bool HasCommunication() const;
  Location Locate(int rank, size_t index) const;
};

// Whether content that has no telling file name looks like a schedule.
bool LooksLikeScheduleCsv(std::string_view content);
// Throws ppc::Error with `bad-input` for cells that cannot be parsed.
ScheduleTable ParseScheduleCsv(std::string_view content, const std::string& name = "schedule");
std::string WriteScheduleCsv(const ActionLists& rows);

}  // namespace ppc
