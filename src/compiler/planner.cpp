#include "compiler/planner.h"

#include "codegen/cache_entry.h"
#include "ir/error.h"

namespace tremula {
namespace {

std::string key_of(const CompileOptions& options, const Streaming& streaming) {
  // A new option does not compile until it is named here, so that it is not forgotten in the key.
  const auto& [target, fold_budget_bytes, tile_samples, winograd, recompute, cache_directory,
               library, prologue, schedules, dump, interpret, progress] = options;
  return cat(fold_budget_bytes, ' ', tile_samples, winograd, recompute,
             encode(target, streaming, schedules));
}

}  // namespace

Planner::Planner(const Program& program, const CompileOptions& options, const Streaming& streaming)
    : program_(program), options_(options), streaming_(streaming) {}

Plan Planner::plan(bool prologue) {
  // A dump is to show each stage.
  if (options_.cache_directory.empty() || options_.dump) return plan_anew(prologue);
  const EncodedProgram source = encode(program_);
  const CacheEntry entry(options_.cache_directory, "plan",
                         {source.bytes, key_of(options_, streaming_), cat(prologue)});
  if (const auto parts = entry.load()) return decode_plan(parts->at(0), source);
  Plan made = plan_anew(prologue);
  entry.store({encode(made, source)});
  return made;
}

Plan Planner::plan_anew(bool prologue) {
  if (!optimized_) optimized_ = optimize(program_, options_);
  CompileOptions options = options_;
  options.prologue = prologue;
  return plan_optimized(*optimized_, options, streaming_);
}

}  // namespace tremula
