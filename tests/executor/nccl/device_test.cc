// Which device a rank takes, on machines that are made up.
#include <c10/util/tempfile.h>

#include <fstream>
#include <map>

#include "launch/launch.h"
#include "ppc/schemas/diagnostic.h"
#include "thread_ranks.h"

namespace ppc::nccl_double {
namespace {

using doctest::Contains;
using Texts = std::map<std::string, std::string>;

std::string Choose(int gpus, int local_rank, const Texts& variables = {}, const Texts& files = {}) {
  const c10::TempDir folder = c10::make_tempdir();
  const std::filesystem::path root = std::filesystem::path(folder.name) / "root";
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  const Environment environment = [&](const std::string& name) {
    return variables.contains(name) ? std::optional(variables.at(name)) : std::nullopt;
  };
  std::string outcome;
  try {
    outcome = runtime::ChooseDeviceOn({gpus, root, environment}, "auto", local_rank).str();
  } catch (const Error& error) {
    outcome = error.what();
  }
  std::filesystem::remove_all(root);
  return outcome;
}

TEST_CASE("a rank takes its own GPU") {
  CHECK(Choose(8, 5, {{"LOCAL_WORLD_SIZE", "8"}}) == "cuda:5");
  CHECK(Choose(1, 3, {{"LOCAL_WORLD_SIZE", "4"}, {"CUDA_VISIBLE_DEVICES", "3"}}) == "cuda:0");
  CHECK(Choose(1, 3, {{"SLURM_LOCALID", "3"}, {"CUDA_VISIBLE_DEVICES", "0"}}) == "cuda:0");
}

TEST_CASE("more ranks than GPUs are refused") {
  const Contains refusal("2 ranks run on this node, but they see 1 GPU");
  CHECK(Text(Choose(1, 0, {{"LOCAL_WORLD_SIZE", "2"}})) == refusal);
  CHECK(Text(Choose(1, 1)) == refusal);
  CHECK(Text(Choose(1, 1, {{"CUDA_VISIBLE_DEVICES", "0"}})) == refusal);
  runtime::forked_ranks = 2;
  CHECK(Text(Choose(1, 0, {{"CUDA_VISIBLE_DEVICES", "3"}})) == refusal);
  runtime::forked_ranks = 0;
}

TEST_CASE("the CPU is taken only where there is no GPU, or the user has hidden it") {
  const auto on_bus = [](const char* kind) {
    return Texts{{"sys/bus/pci/devices/0/vendor", "0x10de\n"},
                 {"sys/bus/pci/devices/0/class", kind}};
  };
  CHECK(Choose(0, 1) == "cpu");
  CHECK(Choose(0, 1, {}, on_bus("0x060400\n")) == "cpu");
  for (const Texts& gpu : {on_bus("0x030200\n"), Texts{{"dev/nvidia2", ""}}}) {
    CHECK(Text(Choose(0, 1, {}, gpu)) == Contains("this process cannot use it"));
    CHECK(Choose(0, 1, {{"CUDA_VISIBLE_DEVICES", ""}}, gpu) == "cpu");
  }
}

TEST_CASE("ranks that NCCL finds on one GPU are told what to do") {
  const std::vector<Outcome> outcomes = Job{}.Run([](Rank& rank) {
    if (rank.index != 0) return;
    rank.log->Fault("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000");
    rank.ConnectAll();
  });
  CHECK(Text(outcomes[0].error) == Contains("each rank needs its own GPU"));
}

}  // namespace
}  // namespace ppc::nccl_double
