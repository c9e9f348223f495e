#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>

#include "codegen/cache_entry.h"
#include "compiler/planner.h"
#include "fuzz/random_options.h"
#include "fuzz/random_program.h"
#include "ir/text.h"
#include "support.h"

namespace tremula {
namespace {

/// No test, also of the C library, may use the user's own cache.
class OwnCache : public testing::Environment {
 public:
  void SetUp() override {
    setenv("XDG_CACHE_HOME", root_.c_str(), 1);
    unsetenv("TREMULA_NO_CACHE");
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

 private:
  std::string root_ = cat(testing::TempDir(), "tremula-cache-", getpid());
};

const auto* const kOwnCache = testing::AddGlobalTestEnvironment(new OwnCache);

TEST(Cache, ProgramsAndPlansAreReadBackWhole) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    Choices choices(seed);
    const CompileOptions options = random_options(choices);
    const Program program = random_program(choices);
    const EncodedProgram source = encode(program);
    const Program same = decode_program(source.bytes, source.lines);
    ASSERT_EQ(to_text(same), to_text(program)) << seed;
    ASSERT_EQ(encode(same).bytes, source.bytes) << seed;

    const Plan plan = make_plan(program, options);
    const std::string bytes = encode(plan, source);
    const Plan restored = decode_plan(bytes, source);
    ASSERT_EQ(restored.text(), plan.text()) << seed;
    ASSERT_EQ(encode(restored, source), bytes) << seed;
    ASSERT_THROW(decode_plan(bytes.substr(0, bytes.size() / 2), source), InternalError);
  }
}

TEST(Cache, EachOptionAndEachPartOfTheTargetIsInThePlansKey) {
  const Program program =
      parse("input f32[64]\n%0 = input f32[64] ()\n%1 = exp f32[64] (%0)\nyield (%1)");
  using Change = void (*)(CompileOptions&, Streaming&);
  const std::vector<Change> changes = {
      [](auto&, auto&) {},
      [](auto& o, auto&) { o.target.vectors = Target::Vectors::Portable; },
      [](auto& o, auto&) { o.target.l1_bytes /= 2; },
      [](auto& o, auto&) { o.target.l2_bytes /= 2; },
      [](auto& o, auto&) { ++o.target.threads; },
      [](auto& o, auto&) { ++o.target.min_shared_cycles; },
      [](auto& o, auto&) { ++o.target.costs.dot_rereads; },
      [](auto& o, auto&) { o.target.dot = 0; },
      [](auto& o, auto&) { o.target.has_uneven_cores = true; },
      [](auto& o, auto&) { o.fold_budget_bytes = 0; },
      [](auto& o, auto&) { o.tile_samples = false; },
      [](auto& o, auto&) { o.winograd = false; },
      [](auto& o, auto&) { o.recompute = true; },
      [](auto& o, auto&) { o.prologue = false; },
      [](auto& o, auto&) { o.schedules["another kernel"] = "its schedule"; },
      [](auto&, auto& s) { s.activations = 0; },
      [](auto&, auto& s) { s.accumulators = 0; },
      [](auto&, auto& s) { s.variables[VariableRole::Model] = 0; },
  };
  for (const bool is_warm : {false, true}) {
    for (size_t k = 0; k < changes.size(); ++k) {
      bool ran_passes = false;
      CompileOptions options{
          .target = {.vectors = Target::Vectors::Neon},
          .cache_directory = cache_directory(),
          .progress = [&](std::string_view phase, double) { ran_passes |= phase == "optimize"; }};
      Streaming streaming;
      changes[k](options, streaming);
      Planner(program, options, streaming).plan(options.prologue);
      EXPECT_NE(ran_passes, is_warm) << "change " << k;
    }
  }
}

}  // namespace
}  // namespace tremula
