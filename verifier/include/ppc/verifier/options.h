// What the verifier is asked, and what it answers, for every kind of input.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/source_map.h"

namespace ppc {

// When a send, a receive or a collective blocks. docs/proofs.md defines each.
enum class Semantics { kStrict, kStreams, kPosted };
std::string_view SemanticsName(Semantics semantics);

struct VerifyOptions {
  std::optional<Semantics> semantics;  // unset: strict for a plan, streams for a schedule
  std::optional<int64_t> world_size;   // the number of ranks that will really be started
  // The work that one solver query may take, in Z3's resource units. No clock is involved.
  uint32_t solver_limit = 5'000'000;
  bool cross_check = false;  // decide deadlock a second time, with Z3
  // Where the plan's model was written, if the caller knows better than the plan does.
  std::optional<SourceMap> model_source;
};

struct Findings {
  Diagnostics diagnostics;
  std::vector<std::string> proved;     // empty unless there is no error
  std::vector<std::string> estimated;  // what holds only if the model's formulas do
  std::vector<std::string> assumed;    // what the proof relies on, or leaves out

  // The first deadlock found. Operations count from 0 in their rank's list.
  struct Wait {
    int rank = 0;
    uint32_t stuck_at = 0;
    int awaited_rank = 0;
    uint32_t awaited = 0;
  };
  std::vector<Wait> cycle;
  std::string cycle_program;  // for a plan: "train", for instance

  void Append(Findings other);
};

}  // namespace ppc
