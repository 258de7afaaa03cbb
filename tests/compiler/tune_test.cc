#include <unistd.h>

#include <filesystem>

#include "ppc/schemas/file_io.h"
#include "support/support.h"

namespace ppc::test {
namespace {

class ConfigFile {
 public:
  explicit ConfigFile(const std::string& keys) { WriteFile(path_, "{" + keys + "}"); }
  ConfigFile(const ConfigFile&) = delete;
  ConfigFile& operator=(const ConfigFile&) = delete;
  ~ConfigFile() { unlink(path_.c_str()); }

  const std::string& path() const { return path_; }

 private:
  std::string path_ =
      std::filesystem::temp_directory_path() / fmt::format("ppc-tune-{}.json", getpid());
};

std::string RandomConfig(Dice& dice) {
  const int hidden = dice.Pick<int>({1024, 4096, 8192});
  const std::string experts = fmt::format(
      R"("qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": {},
         "mlp_only_layers": [{}])",
      hidden, dice.OneIn(2) ? "0" : "");
  return fmt::format(
      R"("model_type": {}, "hidden_size": {}, "intermediate_size": {}, "num_hidden_layers": {},
         "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": {},
         "tie_word_embeddings": {})",
      dice.OneIn(3) ? experts : R"("llama")", hidden, 3 * hidden, dice.Pick<int>({3, 4, 6, 8}),
      dice.Pick<int>({1000, 32000, 128256}), dice.OneIn(2));
}

std::vector<int64_t> TimesOf(const LayoutSearch& search) {
  std::vector<int64_t> times;
  times.reserve(search.layouts.size());
  for (const FoundLayout& layout : search.layouts) times.push_back(layout.step_time);
  return times;
}

TEST_SUITE("tune") {
  TEST_CASE("pruning loses none of the layouts that an exhaustive search finds") {
    const char* const more = std::getenv("PPC_TUNE_CASES");
    int64_t all = 0;
    int64_t simulated = 0;
    int recomputing = 0;
    int sharding = 0;
    int failing = 0;
    for (int seed = 0; seed < (more != nullptr ? std::stoi(more) : 36); ++seed) {
      CAPTURE(seed);
      Dice dice(seed);
      const ConfigFile config(RandomConfig(dice));
      TuneRequest request{{.hf_config = config.path(),
                           .nodes = dice.Pick<int>({1, 2, 2, 3}),
                           .devices_per_node = 2,
                           .global_batch = dice.Pick<int>({6, 12, 24}),
                           .sequence_length = dice.Pick<int>({512, 2048, 8192}),
                           .device = "a100-80gb",
                           .memory_gib = 1e5,
                           .internode_gbps = dice.Pick<double>({10, 100, 1000})},
                          static_cast<Framework>(seed % 4 % 3),
                          dice.Pick<int>({1, 3})};
      // A limit somewhat below what the fastest layout takes makes memory matter.
      const Tuning roomy = Tune(request);
      REQUIRE(Codes(roomy.diagnostics) == "ok");
      request.job.memory_gib = static_cast<double>(roomy.simulations[0].PeakBytes()) / (1 << 30) *
                               dice.Between(40, 100) / 100;
      const Tuning pruned = Tune(request);
      request.exhaustive = true;
      const LayoutSearch exhaustive = FindLayouts(request);
      CHECK(TimesOf(pruned) == TimesOf(exhaustive));
      CHECK(Codes(pruned.diagnostics) == (exhaustive.layouts.empty() ? "out-of-memory" : "ok"));
      for (size_t i = 0; i < pruned.layouts.size(); ++i) {
        CHECK(pruned.simulations[i].issued_time == pruned.layouts[i].step_time);
        recomputing += pruned.layouts[i].recompute != "none" ? 1 : 0;
        sharding += pruned.layouts[i].zero > 1 ? 1 : 0;
      }
      failing += pruned.layouts.empty() ? 1 : 0;
      all += exhaustive.simulated;
      simulated += pruned.simulated;
    }
    CHECK(10 * simulated < all);
    CHECK(std::min({recomputing, sharding, failing}) > 0);
  }
}

}  // namespace
}  // namespace ppc::test
