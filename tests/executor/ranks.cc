#include "ranks.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "precompiled.h"

namespace ppc::test {
namespace {

using namespace std::chrono_literals;

std::string Outcome(const RankBody& body, const std::function<Rendezvous()>& connect) {
  try {
    // Shared memory would take all these small messages, and it copies them at once, which hides a
    // buffer that is reused too soon. So Gloo alone is the default here.
    const bool shared_memory = ProcessEnvironment("PPC_TEST_SHARED_MEMORY").has_value();
    body({connect(),
          {.transport = shared_memory ? MakeCpuTransport : MakeGlooTransport,
           .timeout = 40s,
           .startup_timeout = 60s}});
    return {};
  } catch (const std::exception& error) {
    return fmt::format("threw: {}", error.what());
  }
}

}  // namespace

Outcomes RunAsProcesses(int world, const RankBody& body, std::chrono::milliseconds grace) {
  using Text = std::array<char, 8192>;
  auto* texts = static_cast<Text*>(mmap(nullptr, world * sizeof(Text), PROT_READ | PROT_WRITE,
                                        MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  REQUIRE(texts != MAP_FAILED);
  const auto rank_main = [&](const Launch& launch) {
    alarm(120);
    const std::string outcome = Outcome(body, [&] { return Connect(launch, 60s); });
    outcome.copy(texts[launch.rank].data(), sizeof(Text) - 1);
    return outcome.empty() ? 0 : 1;
  };
  Outcomes outcomes;
  for (const RankExit& exit : RunLocalRanks(world, rank_main, grace)) {
    const std::string text = texts[outcomes.size()].data();
    outcomes.push_back(exit.ok() || !text.empty()
                           ? text
                           : fmt::format("status {}, signal {}", exit.status, exit.signal));
  }
  munmap(texts, world * sizeof(Text));
  return outcomes;
}

Outcomes RunAsThreads(int world, const RankBody& body) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  Outcomes outcomes(world);
  std::vector<std::thread> threads;
  threads.reserve(world);
  for (int rank = 0; rank < world; ++rank) {
    threads.emplace_back([&, rank] {
      outcomes[rank] = Outcome(body, [&] { return Rendezvous{store, rank, world, std::nullopt}; });
    });
  }
  for (std::thread& thread : threads) thread.join();
  return outcomes;
}

void CheckAllPassed(const Outcomes& outcomes) {
  for (size_t rank = 0; rank < outcomes.size(); ++rank) {
    CHECK_MESSAGE(outcomes[rank].empty(), "rank ", rank, " ", outcomes[rank]);
  }
}

void Expect(bool condition, std::string_view what, std::source_location place) {
  if (condition) return;
  throw std::logic_error(fmt::format("{}:{}: {}", place.file_name(), place.line(), what));
}

void ExpectContains(std::string_view text, std::string_view fragment, std::source_location place) {
  Expect(text.find(fragment) != std::string_view::npos,
         fmt::format("expected \"{}\" in:\n{}", fragment, text), place);
}

void ExpectClose(const at::Tensor& actual, const at::Tensor& expected, double tolerance,
                 std::string_view what, std::source_location place) {
  Expect(actual.defined() == expected.defined(),
         fmt::format("{} is {}", what, actual.defined() ? "defined" : "undefined"), place);
  if (!actual.defined()) return;
  Expect(actual.sizes() == expected.sizes() && actual.dtype() == expected.dtype(),
         fmt::format("{} has another shape or dtype", what), place);
  if (actual.numel() == 0) return;
  const at::Tensor wanted = expected.detach().cpu().to(at::kDouble);
  const auto error = (actual.detach().cpu().to(at::kDouble) - wanted).abs().max().item<double>();
  const auto scale = wanted.abs().max().item<double>();
  Expect(error <= tolerance * scale, fmt::format("{} is off by {} in {}", what, error, scale),
         place);
}

void ExpectClose(double actual, double expected, double tolerance, std::string_view what,
                 std::source_location place) {
  Expect(std::abs(actual - expected) <= tolerance * std::abs(expected),
         fmt::format("{} is {}, and not {}", what, actual, expected), place);
}

}  // namespace ppc::test
