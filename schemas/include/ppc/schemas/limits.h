// Input past these limits is refused at once. Each is well above any real job.
#pragma once

#include <cstdint>

namespace ppc::limits {

inline constexpr int64_t kPlanFileBytes = int64_t{1} << 30;
inline constexpr int64_t kModelFileBytes = int64_t{16} << 20;
inline constexpr int64_t kScheduleFileBytes = int64_t{128} << 20;
inline constexpr int64_t kLogBytes = int64_t{1} << 30;  // of one rank of a trace
inline constexpr int64_t kWorldSize = int64_t{1} << 20;
inline constexpr int64_t kPipelineRanks = 1024;
inline constexpr int64_t kDryRunRanks = 1024;  // Each is a process on this machine.
inline constexpr int64_t kLayers = 65536;      // counting repeats
inline constexpr int64_t kStages = 16384;
inline constexpr int64_t kMicrobatches = 100'000;
// Stages times microbatches. A plan has up to about ten operations for each.
inline constexpr int64_t kStageMicrobatches = 1'500'000;
inline constexpr int64_t kOperations = 20'000'000;
inline constexpr int64_t kMicrobatchRows = int64_t{1} << 24;
inline constexpr int64_t kSteps = (int64_t{1} << 31) - 1;  // the last `step` that proofs cover
inline constexpr int64_t kSymbols = 64;
inline constexpr int64_t kTupleMembers = 1024;
inline constexpr int64_t kDimensions = 32;
inline constexpr int64_t kDeclarations = 1024;     // each of: assumptions, ties, collectives
inline constexpr int64_t kLayerDeclarations = 64;  // in one layer, each of: limits, collectives
inline constexpr int64_t kExpressionCharacters = 4096;
inline constexpr int64_t kExpressionDepth = 100;
inline constexpr int64_t kIndexDepth = 4;     // as in n[n[0]]
inline constexpr double kMicroseconds = 1e9;  // of one cost, or of one message

}  // namespace ppc::limits
