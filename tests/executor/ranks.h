// Runs a test's body on several ranks. The test binary decides on what transport and device.
#pragma once

#include <fmt/format.h>

#include <chrono>
#include <functional>
#include <optional>
#include <source_location>
#include <string>
#include <string_view>
#include <vector>

#include "ppc/executor/executor.h"

namespace ppc::test {

struct Rank {
  Rendezvous rendezvous;
  ExecutorOptions options;
};
using RankBody = std::function<void(const Rank&)>;

// What each rank's body threw; empty where it returned.
using Outcomes = std::vector<std::string>;

// Each binary that links the behavioural suite defines this, from one of the two below.
Outcomes RunRanks(int world, const RankBody& body);

// The caller must not have computed any tensor, since it forks. A rank that is still running
// `grace` after another has died is killed.
Outcomes RunAsProcesses(int world, const RankBody& body,
                        std::chrono::milliseconds grace = std::chrono::seconds(30));
Outcomes RunAsThreads(int world, const RankBody& body);

// Fails the test case for each rank that threw.
void CheckAllPassed(const Outcomes& outcomes);

// doctest does not see other processes, so a rank's assertions throw.
void Expect(bool condition, std::string_view what = "a condition is false",
            std::source_location place = std::source_location::current());
void ExpectContains(std::string_view text, std::string_view fragment,
                    std::source_location place = std::source_location::current());
// The largest difference, relative to the largest expected magnitude.
void ExpectClose(const at::Tensor& actual, const at::Tensor& expected, double tolerance,
                 std::string_view what,
                 std::source_location place = std::source_location::current());
void ExpectClose(double actual, double expected, double tolerance, std::string_view what,
                 std::source_location place = std::source_location::current());

template <typename Exception>
Exception ExpectThrow(const std::function<void()>& action, std::string_view fragment,
                      std::source_location place = std::source_location::current()) {
  try {
    action();
  } catch (const Exception& error) {
    ExpectContains(error.what(), fragment, place);
    return error;
  }
  throw std::logic_error(fmt::format("line {}: nothing was thrown", place.line()));
}

}  // namespace ppc::test
